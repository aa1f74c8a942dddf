"""The plan's bytes against the tensors and the collectives of real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from megapos.train import cli
from megapos.train.launch.agent import launch
from megapos.train.run.resolve import open_data, resolve
from megapos.train.settings.compose import compose
from megapos.train.tools.plan import Planner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.train.runs import EXPERIMENTS, layout


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank would send if each collective ran as a ring."""

    sent = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **(options or {})), function.__name__.replace("_", "")
        if "c10d" in function.namespace and not name.startswith(("wait", "recv", "barrier")):
            tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
            if function.namespace == "c10d":
                size = dist.ProcessGroup.unbox(
                    next(a for a in arguments if isinstance(a, torch.ScriptObject))
                ).size()
            else:
                size = dist.distributed_c10d._resolve_process_group(arguments[-1]).size()
            whole = max(tensor.nbytes for tensor in tensors)
            self.sent += (
                whole
                if name.startswith("send")
                else whole * (size - 1) / size * (1 + name.startswith("allreduce"))
            )
        return result


def measure(device, config):
    import deepspeed
    from megapos.train.engine.zero import storage
    from megapos.train.run.loop import start_engine

    # The shared-memory group does not go through torch's dispatcher, so gloo stands in for it.
    dist.new_subgroups_by_enumeration = partial(dist.new_subgroups_by_enumeration, backend="gloo")
    deepspeed.comm.new_group = partial(dist.new_group, backend="gloo")
    engine, size = start_engine(config, device), config.train.micro_batch
    batches = [open_data(config)[1].train_batch(index * size, size) for index in range(config.micro_batches)]
    engine.train_step(1, batches)
    weights = {storage(p).untyped_storage().data_ptr() for p in engine.model.parameters()}
    live, peak = {}, [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, memory = tensor.detach() if tensor.grad_fn else tensor, tensor.untyped_storage()
            if not isinstance(tensor, torch.nn.Parameter) and memory.data_ptr() not in weights:
                live[id(self)] = memory.data_ptr(), memory.nbytes()
                peak[0] = max(peak[0], sum(dict(live.values()).values()))

        def __del__(self):
            live.pop(id(self), None)

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor), Traffic() as traffic:
        engine.train_step(2, batches)
    states = [state for optimizer, _ in engine.update.assignments for state in optimizer.state.values()]
    found = [None] * dist.get_world_size()
    own = {
        "weights": sum(storage(parameter).nbytes for parameter in engine.model.parameters()),
        "optimizer": sum(value.nbytes for state in states for value in state.values() if value.dim()),
        "activations": peak[0],
        "traffic": traffic.sent,
    }
    dist.all_gather_object(found, own)
    return found[:: engine.grid.stage.size()]


@pytest.mark.parametrize(
    ("experiment", "ranks"),
    [
        ("gpt-adamw", "tensor=2 precision=bf16"),
        ("gpt-adamw", "tensor=2 data=2 zero=1 sequence=true micro_batch=3"),
        ("gpt-muon", "data=3 zero=2 micro_batch=2"),
        ("gpt-adamw", "tensor=2 recompute=true"),
        ("gpt-adamw", "pipeline=2 data=2"),
        ("bert-adamw", "data=2 zero=3 micro_batch=3"),
        ("modern-muon", "tensor=2 precision=bf16"),
    ],
)
def test_byte_counts_match_real_ranks(tiny, experiment, ranks):
    larger = "model.hidden=96 model.layers=4 model.context=32"
    config = resolve(compose([*tiny, *f"{larger} {EXPERIMENTS[experiment]} {layout(ranks)}".split()]))
    measured = launch(measure, (config,), ranks=config.parallel.ranks, device="cpu")
    for stage, real in zip(Planner(config).plan(config).stages, measured, strict=True):
        assert (stage.weights, stage.optimizer) == (real["weights"], real["optimizer"])
        assert (stage.activations, stage.traffic) == pytest.approx(
            (real["activations"], real["traffic"]), rel=0.15
        )


LLAMA_70B = (
    "model=gpt_modern model.layers=80 model.hidden=8192 model.heads=64 model.kv_heads=8 model.context=4096 "
    "model.activation=swiglu model.mlp_hidden=28672 model.vocab_size=32000 train.global_batch=1024"
).split()


def test_the_recommendation_can_be_pasted(capsys):
    cli.main(["plan", *LLAMA_70B, "--gpus", "1024", "--memory", "80"])
    config = resolve(
        compose([*LLAMA_70B, *capsys.readouterr().out.splitlines()[-1].split(), "train.device=cpu"])
    )
    assert config.parallel.ranks == 1024
    assert 16 * 69e9 / 1024 < Planner(config).plan(config).fullest.memory < 80 * 2**30


def test_it_says_when_nothing_fits():
    with pytest.raises(SystemExit, match="no layout fits"):
        cli.main(["plan", *LLAMA_70B, "--gpus", "8"])
