"""The sharded layers under torch's own ways of saving: each gives the right weights or an error."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_file, save, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.testing import assert_close

import megapos
from megapos import full_state_dict, load_full_state_dict, load_sharded, save_sharded
from tests.parallel.harness import on_ranks, own, randomized


class Model(nn.Module):
    """It has a tied head, fused matrices, and on 3 ranks a layer of which one rank holds nothing."""

    def __init__(self, group, vocab_size=8):
        super().__init__()
        self.tokens, self.norm = megapos.VocabParallelEmbedding(vocab_size, 6, group=group), nn.LayerNorm(6)
        self.up = megapos.ColumnParallelLinear(6, 4, group=group, parts=(2, 2))
        self.down = megapos.RowParallelLinear(2, 6, group=group)
        self.head = megapos.VocabParallelHead(vocab_size, 6, tied_to=self.tokens)

    def forward(self, ids):
        x = self.tokens(ids)
        hidden = self.up(self.norm(x))
        gate, value = hidden.tensor_split(2, -1)
        return self.head(x + self.down(gate * value), ids.flip(1))


def model_of(group, seed):
    torch.manual_seed(seed)
    state = randomized(Model(None)).state_dict()
    model = Model(group)
    load_full_state_dict(model, state)
    return model


def pickled(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


TREATMENTS = {
    "as it is": lambda state: state,
    "deepcopy": copy.deepcopy,
    "copied by hand": lambda state: {name: tensor.detach().cpu().clone() for name, tensor in state.items()},
    "averaged": lambda state: {name: (tensor + tensor) / 2 for name, tensor in state.items()},
    "through safetensors": lambda state: load(save({name: tensor.clone() for name, tensor in state.items()})),
}


@pytest.mark.parametrize("treatment", TREATMENTS)
@on_ranks(2)
def test_a_saved_state_dict_loads_on_its_own_rank_alone(group, treatment):
    model, files = model_of(group, 0), [None, None]
    assert [key for key in model.state_dict() if "_extra" not in key] == list(Model(None).state_dict())
    dist.all_gather_object(files, pickled(TREATMENTS[treatment](model.state_dict())))
    assert b"LocalShard" not in files[0]
    for assign in (False, True):
        again = model_of(group, 1)
        again.load_state_dict(torch.load(io.BytesIO(files[group.rank()]), weights_only=True), assign=assign)
        assert_close(full_state_dict(again), full_state_dict(model), atol=0, rtol=0)
    other = 1 - group.rank()
    with pytest.raises(ValueError, match=f"tokens.weight is the shard of rank {other} of 2"):
        again.load_state_dict(torch.load(io.BytesIO(files[other])))


@on_ranks(2)
def test_a_ranks_file_that_has_no_mark_still_loads(group):
    model, again = model_of(group, 0), model_of(group, 1)
    again.load_state_dict(dict(model.named_parameters(remove_duplicate=False)))
    assert_close(full_state_dict(again), full_state_dict(model), atol=0, rtol=0)


@on_ranks(2)
def test_the_shards_of_a_state_dict_act_as_the_parameters_storage(group):
    model, again = model_of(group, 0), model_of(group, 1)
    state = model.state_dict()
    state["up.weight"].mul_(0).add_(3)
    assert model.up.weight.eq(3).all()
    assert type(state["up.weight"] + 1) is torch.Tensor
    again.load_state_dict(state, assign=True)
    assert {type(parameter) for parameter in again.parameters()} == {nn.Parameter}
    assert model.state_dict(keep_vars=True)["up.weight"] is model.up.weight


@pytest.mark.parametrize("way", ["save", "async_save", "async_save with a writer", "offloaded", "load"])
@on_ranks(2)
def test_torchs_distributed_checkpoint_refuses_a_state_dict_of_shards(group, tmp_path, way):
    model = model_of(group, 0)
    state = model.state_dict()
    with pytest.raises(dcp.CheckpointException, match=r"use megapos\.save_sharded"):
        if way == "save":
            dcp.save(state, checkpoint_id=tmp_path)
        elif way == "async_save":
            dcp.async_save(state, checkpoint_id=tmp_path).result()
        elif way == "async_save with a writer":
            dcp.async_save(state, storage_writer=dcp.FileSystemWriter(tmp_path)).result()
        elif way == "offloaded":
            state = get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
            dcp.save({"model": state}, checkpoint_id=tmp_path)
        else:
            dcp.save({name: tensor + 0 for name, tensor in state.items()}, checkpoint_id=tmp_path)
            dcp.load(state, checkpoint_id=tmp_path)


def optimizers_of(model, group, lr):
    shards, matrices = megapos.named_shards(model), {"up.weight": model.up.weight}
    muon = megapos.Muon(matrices.values(), lr=lr, shards=[shards[name] for name in matrices], group=group)
    rest = [parameter for name, parameter in model.named_parameters() if name not in matrices]
    return muon, torch.optim.AdamW([{"params": rest[:1], "lr": lr / 2}, {"params": rest[1:]}], lr=lr)


def train(model, optimizers, steps, data=None):
    for step in steps:
        model.zero_grad()
        model(own(torch.randint(8, (4, 5), generator=torch.Generator().manual_seed(step)), data)).backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_model_and_its_optimizers_saved_under_ddp_go_on_alike_on_any_layout(ranks, tmp_path):
    def begin(_):
        grid = megapos.Grid(tensor=2)
        model = model_of(grid.tensor, 0)
        optimizers = optimizers_of(model, grid.tensor, lr=0.05)
        replicas = nn.parallel.DistributedDataParallel(model, process_group=grid.data)
        train(replicas, optimizers, range(2), grid.data)
        save_sharded(tmp_path / "first", replicas, *optimizers)
        return full_state_dict(model)

    def go_on(group, source, target):
        model = model_of(group, 1)
        optimizers = optimizers_of(model, group, lr=7.0)
        load_sharded(tmp_path / source, model, *optimizers)
        save_sharded(tmp_path / target, model, *optimizers)
        train(model, optimizers, range(2, 4))
        return full_state_dict(model)

    saved, unbroken = ranks(4, begin)[0], model_of(None, 0)
    train(unbroken, optimizers_of(unbroken, None, lr=0.05), range(4))
    for state in [*ranks(3, go_on, "first", "second"), go_on(None, "second", "third")]:
        assert_close(state, unbroken.state_dict(), atol=1e-5, rtol=0)
    plain = {"model": Model(None).state_dict()}
    dcp.load(plain, checkpoint_id=tmp_path / "first")
    assert_close(plain["model"], saved, atol=0, rtol=0)


@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(group, tmp_path):
    model = model_of(group, 0)
    with pytest.raises(ValueError, match="not a finished checkpoint"):
        load_sharded(tmp_path, model)
    save_sharded(tmp_path, model)
    with pytest.raises(ValueError, match="name a new folder"):
        save_sharded(tmp_path, model)
    with pytest.raises(ValueError, match=r"tokens.weight has shape \(8, 6\)"):
        load_sharded(tmp_path, Model(group, vocab_size=9))
    with pytest.raises(ValueError, match=r"unexpected \['model.down"):
        load_sharded(tmp_path, model.up)
    with pytest.raises(ValueError, match="without an optimizer for tokens"):
        load_sharded(tmp_path, model, torch.optim.SGD(model.parameters()))
    train(model, [factored := torch.optim.Adafactor(model.parameters())], range(1))
    with pytest.raises(ValueError, match="row_var is not shaped like its parameter"):
        save_sharded(tmp_path / "factored", model, factored)


@on_ranks(2)
def test_safetensors_saves_a_model_with_a_tied_head(group, tmp_path):
    path = tmp_path / f"{group.rank()}.safetensors"
    save_file(full_state_dict(model_of(group, 0), remove_duplicate=True), path)
    again = model_of(None, 1)
    load_full_state_dict(again, load_file(path))
    assert_close(again.state_dict(), model_of(None, 0).state_dict(), atol=0, rtol=0)
