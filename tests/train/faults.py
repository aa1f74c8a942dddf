"""Models with a planted fault, for `model._target_`."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from megapos import GPT, Loss


class Faulty(GPT):
    """Does `fault` on one rank, in the micro-batches that begin in `range(start, stop, period)`."""

    def __init__(
        self,
        architecture,
        *,
        fault,
        rank=0,
        start=0,
        stop=10**9,
        period=1,
        marker=None,
        victim=None,
        **options,
    ):
        super().__init__(architecture, **options)
        self.fault, self.samples, self.marker = fault, range(start, stop, period), marker and Path(marker)
        self.victim = victim
        self.chosen = dist.get_rank() == rank
        if fault == "gradient":  # from this MLP back, the gradients depend on the number of tensor ranks
            factor = float(options["group"].size())
            self.blocks["1"].mlp.register_forward_hook(lambda _, x, y: y * factor - y.detach() * (factor - 1))

    def run_stage(self, batch, stream):
        active = self.training and batch.first_sample in self.samples
        if active and self.fault == "no_targets":
            batch.targets.fill_(-100)
        output = super().run_stage(batch, stream)
        if not (active and self.chosen) or (self.marker and self.marker.exists()):
            return output
        if self.marker:
            self.marker.touch()
        match self.fault:
            case "infinite":
                getattr(output, "total", output).register_hook(lambda grad: grad * torch.inf)
            case "nan_loss":  # the gradient stays finite
                output.total = output.total + torch.nan
            case "nan_weight":  # of a token that never occurs
                self.embeddings.tokens.weight.data[-1] = torch.nan
            case "write" | "write_and_kill":
                with Path(self.victim).open("r+b") as file:
                    file.seek(10)
                    file.write(b"b\0" if self.fault == "write" else b"zz")
                if self.fault == "write_and_kill":
                    os.kill(os.getpid(), signal.SIGKILL)
            case "raise":
                raise KeyError("planted")
            case "exit":
                os._exit(3)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "stall":
                time.sleep(1000)
        return output


class Fixed(GPT):
    """Sample `i` has `counts[i]` targets, each with loss `losses[i]`."""

    def __init__(self, architecture, *, counts, losses, **options):
        super().__init__(architecture, **options)
        self.counts, self.losses = counts, losses

    def loss(self, batch):
        total, count = 0 * super().loss(batch).total, 0
        for sample in range(batch.first_sample, batch.first_sample + len(batch.targets)):
            if sample < len(self.counts):
                total, count = total + self.counts[sample] * self.losses[sample], count + self.counts[sample]
        return Loss(total, count)


def planted(cls, **arguments):
    settings = (f"+model.args.{name}={str(value).replace(' ', '')}" for name, value in arguments.items())
    return " ".join([f"model._target_={cls.__module__}.{cls.__name__}", *settings])
