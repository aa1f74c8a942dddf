"""The shared-memory group gives what gloo gives."""

import sys

import pytest
import torch
import torch.distributed as dist
from megapos.train.engine import buckets
from megapos.train.launch.agent import launch
from megapos.train.launch.shared_memory import SLOT_BYTES, SharedMemoryGroup

from megapos.parallel import collectives


def every_collective(tensor, group):
    summed, largest, sent, swapped = (tensor.clone() for _ in range(4))
    dist.all_reduce(summed, group=group)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    dist.broadcast(sent, group=group, group_src=group.size() - 1)
    dist.all_to_all_single(swapped, tensor, group=group)
    # Rank r sends (r + peer) % 3 rows to each peer, so some messages are empty.
    counts = [(group.rank() + peer) % 3 * tensor.shape[1] for peer in range(group.size())]
    uneven = tensor.new_empty(sum(counts))
    dist.all_to_all_single(uneven, tensor.flatten()[: sum(counts)], counts, counts, group=group)
    gathered = collectives.all_gather(tensor.T, group, 1)
    scattered = collectives.reduce_scatter(tensor, group, 0)
    # The engine's buckets do both halves of a sum in place.
    bucket = tensor.flatten().clone()
    share = bucket.chunk(group.size())[group.rank()]
    buckets._reduce_scatter(share, bucket, group=group)
    buckets._all_gather(bucket, share, group)
    assert bucket.equal(summed.flatten())
    return summed, largest, sent, swapped, uneven, gathered, scattered


def compare_with_gloo(device):
    ours, gloo = dist.new_group(), dist.new_group(backend="gloo")
    assert isinstance(ours, SharedMemoryGroup)
    torch.manual_seed(dist.get_rank())
    for columns in (1, 5, SLOT_BYTES // 9):
        for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.int64):
            tensor = torch.randint(-40, 40, (6, columns)).to(dtype)
            torch.testing.assert_close(
                every_collective(tensor, ours), every_collective(tensor, gloo), atol=0, rtol=0
            )
    for _ in range(2000):  # gloo's threads free these tensors while the next call enters it
        dist.all_to_all_single(torch.empty(6), torch.ones(6), group=ours)
    return True


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_collective_equals_gloos(ranks):
    assert launch(compare_with_gloo, (), ranks=ranks, device="cpu", timeout=60)


def backend_of(device):
    return dist.get_backend()


def test_a_setting_leaves_it_all_to_gloo():
    assert launch(backend_of, (), ranks=2, device="cpu", shared_memory=False) == "gloo"
