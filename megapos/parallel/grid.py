"""Process groups, cut from one grid of ranks."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None
"""None stands for this process alone, never for torch's default group."""


def group_size(group: Group) -> int:
    return 1 if group is None else group.size()


def group_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


class Grid:
    """The ranks of a job as a `[pipeline, data, tensor]` grid, with this rank's group along each axis.

    Tensor ranks are neighbours, because they talk the most. Every rank must build the grid, after
    `torch.distributed.init_process_group`. It is also the `mpu` that `deepspeed.initialize` takes.

    Attributes:
        tensor: the ranks that hold the shards of the same layers.
        data: the ranks that hold the same shards and see different samples.
        stage: all the ranks of this rank's pipeline stage, ordered by data rank and then by tensor rank.
        ends: this rank and its counterpart at the other end of the pipeline; None on any other rank.
    """

    def __init__(self, tensor: int = 1, pipeline: int = 1, *, timeout: timedelta | None = None) -> None:
        world = dist.get_world_size()
        if min(tensor, pipeline) < 1 or world % (tensor * pipeline):
            raise ValueError(f"tensor={tensor} x pipeline={pipeline} does not divide the {world} ranks")
        self._ranks = ranks = torch.arange(world, device="cpu").view(pipeline, -1, tensor)
        self._timeout = timeout
        self._across_stages: dict[tuple[int, ...], Group] = {}

        self.stage_count = pipeline
        self.stage_index = dist.get_rank() // ranks[0].numel()
        self.tensor = self._own_row(ranks.flatten(0, 1))
        self.data = self._own_row(ranks.transpose(1, 2).flatten(0, 1))
        self.stage = self._own_row(ranks.flatten(1))
        self.ends = self.across_stages((0, pipeline - 1)) if pipeline > 1 else None

    def _own_row(self, rows: Tensor) -> dist.ProcessGroup:
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=self._timeout)[0]

    def across_stages(self, stages: tuple[int, ...]) -> Group:
        """This rank and those in its place in the other `stages`; None on a rank of any other stage.

        The first call for these stages makes the group, so every rank must make that call.
        """
        if stages not in self._across_stages:
            self._across_stages[stages] = self._own_row(self._ranks[list(stages)].flatten(1).T)
        return self._across_stages[stages]

    # DeepSpeed must not find `get_sequence_parallel_*` here: it assumes Ulysses and doubles the gradients.
    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.tensor

    def get_model_parallel_rank(self) -> int:
        return self.tensor.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.tensor.size()

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.data

    def get_data_parallel_rank(self) -> int:
        return self.data.rank()

    def get_data_parallel_world_size(self) -> int:
        return self.data.size()
