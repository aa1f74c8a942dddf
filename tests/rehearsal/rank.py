"""One rank of a job on fake GPUs: the real config, loop, engine and saver. Its group sends nothing."""

import contextlib
import io
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megapos.train.run.preparation import prepared
from megapos.train.settings.compose import compose, stated_keys
from megapos.train.settings.config import Config
from torch.testing._internal.distributed.fake_pg import FakeStore

from megapos.layers import attention
from tests.rehearsal.recorder import Record


@dataclass
class Rehearsal:
    """`saved` has the shape and type of each tensor that this rank wrote, and `output` what it printed."""

    config: Config
    record: Record
    saved: dict
    output: str


@contextlib.contextmanager
def fake_job(overrides, ranks, rank):
    """Joins `ranks` H100s, and yields the job as it is prepared for them."""
    from deepspeed.runtime.pipe.engine import PipelineEngine

    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    new_group = dist.new_group
    dist.new_group = lambda *arguments, backend=None, **options: new_group(*arguments, **options)
    with prepared(compose(overrides), stated_keys(overrides), launched=ranks) as job:
        # A stage learns the shape of its input from values, which a fake message does not have.
        config = job.config
        slices = config.parallel.tensor if config.parallel.sequence else 1
        shape = -(-config.train.micro_batch * config.model.context // slices), config.model.hidden
        PipelineEngine._recv_tensor_meta = lambda *_: torch.empty(shape, device="cuda")
        yield job


def rehearse(overrides, ranks, rank, plant=None):
    """Train with compiling switched off, since it needs Triton. `plant` may first put a fault in."""
    from megapos.train.run import loop
    from megapos.train.storage import saver

    from tests.rehearsal.fake_cuda import FakeCuda

    saved = {}

    def save_file(tensors, path, metadata):
        assert all(tensor.is_cpu for tensor in tensors.values())
        saved.update({name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()})
        path.touch()

    def flex_attention(q, k, v, block_mask, enable_gqa):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, block_mask.kv_indices)

    def all_gather_object(everyones, own, group=None):
        cuda.step.host_messages.append("all_gather_object")
        everyones[:] = [own] * len(everyones)

    dist.all_gather_object = all_gather_object
    saver.save_file, attention.flex_attention = save_file, flex_attention
    torch.compile = lambda function, **_: function
    if plant:
        plant()
    with fake_job(overrides, ranks, rank) as job:
        cuda = FakeCuda()
        cuda.mark_steps_of(loop.Engine)
        with cuda.fakes, cuda, contextlib.redirect_stdout(io.StringIO()) as output:
            loop.train(torch.device("cuda", 0), job)
    return Rehearsal(job.config, cuda.record, saved, output.getvalue())
