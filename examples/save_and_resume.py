"""The loop of own_loop.py with checkpoints. Kill it at any time, and start it again on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/save_and_resume.py
"""

import gc
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, and then it keeps the default group alive
from own_loop import TEXT, NextByte

import megapos

STEPS, SAVE_EVERY = 40, 10


def last_saved_step(folder: Path) -> int:
    """A save writes `.metadata` last, so one that was cut short does not count, and is written again."""
    finished = [path.parent.name for path in folder.glob("step_*/.metadata")]
    return max((int(name.removeprefix("step_")) for name in finished), default=0)


def train(group: dist.ProcessGroup | None, folder: Path) -> dict[int, float]:
    torch.manual_seed(0)
    model = NextByte(group)
    optimizer = torch.optim.AdamW(megapos.weight_decay_groups(model, 0.1), lr=0.003)
    if done := last_saved_step(folder):
        megapos.load_sharded(folder / f"step_{done}", model, optimizer)

    losses = {}
    for step in range(done + 1, STEPS + 1):
        # The batch depends on the step alone, so a resumed run sees the data that it would have seen.
        window = TEXT[step % 16 :]
        loss = model(window[:-1], window[1:])
        loss.backward()
        megapos.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
        if step % SAVE_EVERY == 0:
            megapos.save_sharded(folder / f"step_{step}", model, optimizer)
    return losses


def main() -> None:
    losses = train(dist.group.WORLD, Path("runs/save_and_resume"))
    result = f"ran {len(losses)} steps, to a loss of {losses[STEPS]:.3f}" if losses else "nothing left to do"
    print(f"rank {dist.get_rank()}: {result}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # a group that a model still holds keeps its threads, and they can abort Python's exit
    dist.destroy_process_group()
