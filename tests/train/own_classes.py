"""A dataset, a model, a part and callbacks, as a user would write them."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F

from megapos import GPT, Loss
from megapos.checkpoint import Checkpoint


class Noisy:
    """Items of differing lengths, drawn from all three generators, with a weight for each token."""

    def __init__(self, context, size=30, top=200):
        self.context, self.size, self.top = context, size, top

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        length = random.randint(2, self.context)
        return {"input_ids": torch.randint(self.top, (length,)), "weight": np.random.rand(length)}


class Other(Noisy):
    pass


class Weighted(GPT):
    def loss(self, batch):
        logits = self(batch.tokens)
        each = F.cross_entropy(logits.transpose(1, 2), batch.targets, reduction="none")
        hits = (logits.argmax(-1) == batch.targets).sum()
        weights = batch.extras["weight"]
        return Loss((each * weights).sum(), weights.sum(), metrics={"accuracy": hits})


class Scaled(torch.nn.LayerNorm):
    pass


class Diary:
    """Writes down each event, and stops in the method `stop_in` at step `at`."""

    def __init__(self, stop_in=None, at=0):
        self.stop_in, self.at, self.losses = stop_in, at, {}

    def _note(self, run, event):
        with (run.run_dir / "diary").open("a") as file:
            print(json.dumps([event, run.step]), file=file)
        if (event, run.step) == (self.stop_in, self.at):
            run.stop("enough")

    def on_start(self, run):
        self._note(run, "start")

    def on_step(self, run, metrics):
        self.losses[run.step] = np.float64(metrics["loss"])
        run.log(summed=sum(self.losses[step] for step in range(1, run.step + 1)))
        self._note(run, "step")

    def on_validation(self, run, metrics):
        self._note(run, "validation")

    def on_checkpoint(self, run, folder):
        checkpoint = Checkpoint.open(folder)
        assert (checkpoint.step, checkpoint.damage()) == (run.step, [])
        self._note(run, "checkpoint")

    def on_end(self, run):
        self._note(run, "end")

    def state_dict(self):
        return self.losses

    def load_state_dict(self, state):
        self.losses = state


class LogsLoss:
    def on_step(self, run, metrics):
        run.log(loss=0)


class Misspelled:
    def on_step_end(self, run, metrics):
        pass
