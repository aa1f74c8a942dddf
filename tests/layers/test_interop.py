"""The layers inside other people's programs."""

import copy
import os
import subprocess
import sys
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import megapos
from megapos import clip_grad_norm_, full_state_dict, load_full_state_dict, weight_decay_groups
from tests.parallel.harness import (
    assert_same_grads,
    compiled,
    full_grads,
    on_ranks,
    own,
    randomized,
    relative_error,
)
from tests.ranks import Ranks


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(7, 6), nn.LayerNorm(6)
        self.up, self.down, self.head = nn.Linear(6, 9), nn.Linear(9, 6), nn.Linear(6, 7)
        self.head.weight = self.tokens.weight
        self.positions = megapos.SinePositionalEmbedding(5, 6)

    def hidden(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return x + self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, ids):
        return F.cross_entropy(self.head(self.hidden(ids)).mT, ids.flip(1))


class Sharded(Dense):
    def __init__(self, group):
        super().__init__()
        self.tokens = megapos.VocabParallelEmbedding(7, 6, group=group)
        self.up = megapos.ColumnParallelLinear(6, 9, group=group)
        self.down = megapos.RowParallelLinear(9, 6, group=group)
        self.head = megapos.VocabParallelHead(7, 6, bias=True, tied_to=self.tokens)
        self.positions = megapos.SinePositionalEmbedding(5, 6, group=group)

    def forward(self, ids):
        return self.head(self.hidden(ids), ids.flip(1))


def counterparts(group):
    model, dense = Sharded(group), randomized(Dense())
    load_full_state_dict(model, dense.state_dict())
    return model, dense, torch.randint(7, (4, 5))


@pytest.fixture
def own_ranks():
    """DeepSpeed and Megatron-Core keep their groups in globals, which must not reach the shared ranks."""
    pool = Ranks()
    yield pool
    pool.close()


@pytest.mark.parametrize("way", ["deepcopy", "checkpoint", "compile", "fullgraph"])
@on_ranks(None, 2)
def test_torchs_transforms_keep_the_loss_and_gradients(group, way):
    model, dense, ids = counterparts(group)
    if way == "deepcopy":
        model = copy.deepcopy(model)
        loss = model(ids)
    elif way == "checkpoint":
        loss = checkpoint(model, ids, use_reentrant=False)
    elif way == "compile":
        loss = compiled(model, fullgraph=False)(ids)
    else:
        loss = F.cross_entropy(compiled(lambda ids: model.head(model.hidden(ids)))(ids).mT, ids.flip(1))
    expected = dense(ids)
    assert_close(loss, expected)
    (loss + expected).backward()
    assert_same_grads(model, dense)


@on_ranks(2)
def test_a_second_derivative_is_refused(group):
    model, x, target = Sharded(group), torch.randn(2, 6, requires_grad=True), torch.tensor([0, 1])
    for y in (
        model.up(x),
        model.head(x),
        megapos.VocabParallelHead(7, 6)(x, target),
        megapos.vocab_parallel_cross_entropy(x, target, vocab_size=12, group=group),
    ):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(y.sum(), x, create_graph=True)


@on_ranks(2)
def test_wrappers_that_rename_parameters_do_not_hide_their_shards(group):
    model, dense, ids = counterparts(group)
    model.up = checkpoint_wrapper(model.up)
    model = checkpoint_wrapper(model)
    (model(ids) + dense(ids)).backward()
    assert_close(full_state_dict(model), dense.state_dict())
    assert_close(clip_grad_norm_(model, 1), nn.utils.clip_grad_norm_(dense.parameters(), 1))
    assert [len(found["params"]) for found in weight_decay_groups(model, 0.1)] == [3, 5]


@on_ranks(2)
def test_autocast_computes_in_bf16_and_gives_fp32_gradients(group):
    model, dense, ids = counterparts(group)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.head(model.down(model.up(torch.ones(6)))).dtype == torch.bfloat16
        loss = model(ids)
    (loss + dense(ids)).backward()
    for name, grad in full_grads(model).items():
        assert grad.dtype == torch.float32
        assert relative_error(grad, dense.get_parameter(name).grad) < 0.02


@on_ranks(2)
def test_a_repr_shows_the_full_sizes_and_the_shard(group):
    model, rank = Sharded(group), group.rank()
    for layer, sizes, shape in [
        (model.tokens, "7, 6", (4 - rank, 6)),
        (model.head, "7, 6", (4 - rank, 6)),
        (model.up, "in_features=6, out_features=9", (5 - rank, 6)),
        (model.down, "in_features=9, out_features=6", (6, 5 - rank)),
    ]:
        assert sizes in repr(layer)
        assert f"shard={rank + 1}/2 of shape {shape}" in repr(layer)


def dense_step(dense, ids):
    """One clipped SGD step, which unlike Adam's shows a wrong scale. Returns the gradient norm."""
    dense.zero_grad()
    dense(ids).backward()
    norm = nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
    torch.optim.SGD(dense.parameters(), lr=1).step()
    return norm


@on_ranks(4)
def test_ddp_over_a_device_mesh_trains_as_one_process(group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, dense, ids = counterparts(mesh.get_group("tensor"))
    replicas = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("data"))
    for _ in range(2):
        replicas.zero_grad()
        replicas(own(ids, mesh.get_group("data"))).backward()
        assert_close(clip_grad_norm_(replicas, 0.1), dense_step(dense, ids))
        torch.optim.SGD(replicas.parameters(), lr=1).step()
    assert_close(full_state_dict(model), dense.state_dict())


def train_with_deepspeed(_, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    grid = megapos.Grid(tensor=2)
    for stage in range(4):
        model, dense, ids = counterparts(grid.tensor)
        groups = [[id(p) for p in found["params"]] for found in weight_decay_groups(model, 0.1)]
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 0.1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, mpu=grid, config=config)
        assert (model.up.weight.numel() == 0) == (stage == 3)
        assert [[id(p) for p in found["params"]] for found in weight_decay_groups(model, 0.1)] == groups
        for _ in range(2):
            engine.backward(engine(own(ids, grid.data)))
            engine.step()
            assert_close(
                float(engine.get_global_grad_norm()), float(dense_step(dense, ids)), rtol=1e-5, atol=0
            )
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert_close(full_state_dict(model), dense.state_dict())
        engine.save_checkpoint(folder / str(stage))
        engine.backward(engine(own(ids, grid.data)))
        engine.step()
        engine.load_checkpoint(folder / str(stage))
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert_close(full_state_dict(model), dense.state_dict())


def test_a_users_deepspeed_engine_trains_as_one_process_and_reloads(own_ranks, tmp_path):
    own_ranks(4, train_with_deepspeed, tmp_path)


def test_megatron_core_agrees_on_shards_loss_and_gradients(own_ranks):
    def compare(group):
        from megatron.core import ModelParallelConfig, parallel_state
        from megatron.core import tensor_parallel as mcore

        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
        init = {"init_method": nn.init.xavier_normal_}
        torch.manual_seed(1)
        theirs = nn.Sequential(
            mcore.VocabParallelEmbedding(8, 6, config=config, **init),
            mcore.ColumnParallelLinear(6, 10, config=config, **init),
            mcore.RowParallelLinear(
                10, 6, config=config, bias=True, input_is_parallel=True, skip_bias_add=False, **init
            ),
            mcore.ColumnParallelLinear(6, 8, config=config, bias=False, **init),
        )
        torch.manual_seed(1)
        ours = nn.Sequential(
            megapos.VocabParallelEmbedding(8, 6, group=group, **init),
            megapos.ColumnParallelLinear(6, 10, group=group, **init),
            megapos.RowParallelLinear(10, 6, group=group, **init),
            megapos.VocabParallelHead(8, 6, group=group, **init),
        )
        assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()), atol=0, rtol=0)
        ids, target = torch.randint(8, (2, 3, 4))
        x = theirs[0](ids)
        for layer in theirs[1:]:
            x, _ = layer(x)
        expected = mcore.vocab_parallel_cross_entropy(x.clone(), target)
        actual = ours[3](ours[:3](ids), target, reduction="none")
        assert_close(actual, expected)
        (actual + expected).sum().backward()
        assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])

    own_ranks(2, compare)


def test_the_package_exports_the_api_and_its_types():
    from megapos import api

    assert {name: getattr(megapos, name) for name in megapos.__all__} == {
        name: getattr(api, name) for name in api.__all__
    }
    assert not hasattr(megapos, "unknown")
    assert (files("megapos") / "py.typed").is_file()


def test_the_library_loads_only_torch_and_changes_nothing():
    script = """
import logging, os, sys, threading, warnings
import megapos
assert "torch" not in sys.modules
import torch

def state():
    return (dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads(), list(warnings.filters),
            list(logging.root.handlers), threading.active_count(), torch.distributed.is_initialized())

modules, before = set(sys.modules), state()
from megapos import BERT, GPT, Grid, Muon, clip_grad_norm_, extended_attention_mask, full_state_dict
from megapos import ColumnParallelLinear, RowParallelLinear, SinePositionalEmbedding
from megapos import VocabParallelEmbedding, VocabParallelHead, weight_decay_groups
with torch.random.fork_rng(devices=[]):
    ids = torch.arange(4)
    embedding = VocabParallelEmbedding(4, 4)
    x = embedding(ids) + SinePositionalEmbedding(4, 4)(ids)
    x = RowParallelLinear(4, 4)(ColumnParallelLinear(4, 4)(x))
    VocabParallelHead(4, 4, tied_to=embedding)(x, ids).backward()
assert state() == before, [(old, new) for old, new in zip(before, state()) if old != new]
print(*{name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names - {"torch"})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "megapos\n"), result.stderr


@pytest.mark.gpu
def test_on_cuda_a_bad_id_is_an_asynchronous_assertion():
    script = """
import torch, megapos
layer, ids = megapos.VocabParallelEmbedding(7, 4).cuda(), torch.tensor([6]).cuda()
torch.cuda.set_sync_debug_mode("error")
layer(ids)
print("no synchronisation", flush=True)
torch.cuda.set_sync_debug_mode("default")
layer(ids + 1)
torch.cuda.synchronize()
"""
    # A failed device-side assertion leaves the process unable to use the GPU.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "no synchronisation" in result.stdout
    assert "device-side assert" in result.stderr
