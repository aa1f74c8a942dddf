"""How the ranks of an outside launcher meet, and take an interface and a GPU. See also tests/cluster."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megapos.train.launch import gpus, network, rank
from megapos.train.launch.agent import launch
from megapos.train.launch.rendezvous import Master, Member, meet

from tests.train.test_launchers import free_port


def meet_in_threads(master, present, size, timeout, gpu="gpu"):
    """What `meet` returns or raises on each rank that is present. Rank 0 is started last."""
    with ThreadPoolExecutor(size) as pool:
        calls = {i: pool.submit(meet, master, i, size, f"{gpu}{i}", timeout) for i in reversed(present)}
    return [calls[i].exception() or calls[i].result() for i in present]


@pytest.fixture
def agent_store(monkeypatch):
    """A store that outlives the ranks, as torchrun's does."""
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    yield Master("127.0.0.1", store.port)


def test_a_restart_sees_nothing_of_earlier_attempts_whether_they_met_or_not(agent_store):
    for attempt, absent in enumerate([None, None, 0, 1, 2]):
        if absent is not None:
            meet_in_threads(agent_store, [i for i in range(3) if i != absent], 3, 0.2, gpu="dead")
        met = meet_in_threads(agent_store, range(3), 3, 60, gpu=f"{attempt}-")
        for store, members in met:
            assert [member.gpu for member in members] == [f"{attempt}-{i}" for i in range(3)]
            assert not store.check(["used"])
        met[0][0].add("used", 1)
        assert all(store.check(["used"]) for store, _ in met)


@pytest.mark.parametrize(("present", "absent"), [([0, 2], "rank 1"), ([0], "ranks 1, 2"), ([1, 2], "rank 0")])
def test_those_who_wait_name_the_ranks_that_did_not_join(agent_store, present, absent):
    for error in meet_in_threads(agent_store, present, 3, 1):
        assert isinstance(error, TimeoutError)
        assert str(error).startswith(f"{absent} of 3 did not join in launch.timeout=1 s")


def test_a_master_that_never_starts_is_named():
    port = free_port()
    with pytest.raises(TimeoutError, match=f"found nobody at MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"):
        meet(Master("127.0.0.1", port), 1, 2, None, 0.2)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(OSError, match="the port is free"):
        meet(Master(*other.getsockname()), 0, 2, None, 5)


@pytest.mark.parametrize("port", ["", "http", "0", "70000"])
def test_a_port_that_is_none_is_refused(monkeypatch, port):
    monkeypatch.setenv("MASTER_PORT", port)
    with pytest.raises(ValueError, match=f"MASTER_PORT={port} is not a port"):
        Master.from_environment()


@pytest.mark.parametrize(
    ("ours", "master", "expected"),
    [
        ("127.0.0.1", "127.0.1.1", None),
        ("::1", "::1", None),
        ("10.0.0.2", "10.0.0.2", None),
        ("10.0.0.2", "10.0.0.1", "wire"),
        ("fd00::2", "fd00::1", "wire6"),
        ("fe80::2", "fe80::1", "wire6"),
    ],
)
def test_a_rank_takes_the_interface_that_reaches_a_master_elsewhere(monkeypatch, ours, master, expected):
    def entry(address):
        return SimpleNamespace(address=address, family=socket.AF_INET6 if ":" in address else socket.AF_INET)

    machine = {"bridge": ["172.17.0.1"], "wire": ["10.0.0.2"], "wire6": ["fd00::2", "fe80::2%wire6"]}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {k: list(map(entry, v)) for k, v in machine.items()})
    connection = SimpleNamespace(getsockname=lambda: (ours, 1), getpeername=lambda: (master, 2))
    settings = network.interface_settings([None, network.outward_address(connection)], 1)
    assert settings == ({"GLOO_SOCKET_IFNAME": expected} if expected else network.ON_LOOPBACK)


def join_with_stand_ins(group, port, visible, variables):
    """Join as a rank that sees the GPUs `visible[rank]`. Only the meeting is real."""
    index, uuids = group.rank(), visible[group.rank()]
    environment = {"RANK": index, "LOCAL_RANK": index, "OMPI_COMM_WORLD_LOCAL_RANK": index}
    environment |= {"WORLD_SIZE": group.size(), "MASTER_ADDR": "localhost", "MASTER_PORT": port}
    environment |= {"OMP_NUM_THREADS": 1, **variables}
    cuda = {
        "device_count": lambda: len(uuids),
        "get_device_properties": lambda device: SimpleNamespace(uuid=uuids[device.index]),
        "set_device": mock.Mock(),
    }
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in environment.items()}, clear=True),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(dist, "init_process_group"),
    ):
        try:
            device = rank.join("cuda" if uuids else "cpu", 60)
        except ValueError as error:
            return str(error)
        assert cuda["set_device"].call_args_list == ([mock.call(device)] if uuids else [])
        return device, dict(os.environ)


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        (["a", "b", "c", "d"], [0, 0, 0, 0]),  # --gpus-per-task=1
        (["ab", "cd", "ef", "gh"], [0, 1, 0, 1]),
        (["abcd"] * 4, [0, 1, 2, 3]),
    ],
)
def test_each_rank_takes_a_gpu_of_its_own_and_tells_deepspeed(ranks, visible, indices):
    joined = ranks(4, join_with_stand_ins, free_port(), visible, {})
    for (device, environment), index in zip(joined, indices, strict=True):
        assert device == torch.device("cuda", index)
        assert environment["LOCAL_RANK"] == environment["OMPI_COMM_WORLD_LOCAL_RANK"] == str(index)


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        (["a"] * 4, "ranks 0 and 1 would share a GPU: {} has 4 ranks on 1 GPU;"),
        (["abc"] * 4, "ranks 0 and 3 would share a GPU: {} has 4 ranks on 3 GPUs;"),
        (["a", "b", "c", "b"], "ranks 1 and 3 would share a GPU: {} has 4 ranks on 3 GPUs;"),
        (["a", "b", "", "d"], "rank 2 on {} has no GPU while other ranks have one;"),
    ],
)
def test_every_rank_refuses_unless_each_has_its_own_gpu(ranks, visible, message):
    for refusal in ranks(4, join_with_stand_ins, free_port(), visible, {}):
        assert refusal.startswith(message.format(socket.gethostname()))


def test_a_refusal_counts_the_ranks_and_gpus_of_the_node_at_fault():
    members = [Member(host, None, gpu) for host, gpu in zip("xxyy", "abcc", strict=True)]
    with pytest.raises(ValueError, match="ranks 2 and 3 would share a GPU: y has 2 ranks on 1 GPU;"):
        gpus.check_one_each(members)


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({}, (network.LOOPBACK, network.LOOPBACK)),
        ({"NCCL_SOCKET_IFNAME": "fast"}, (network.LOOPBACK, "fast")),
        ({"GLOO_SOCKET_IFNAME": "mine"}, ("mine", None)),
    ],
)
def test_ranks_on_one_machine_stay_on_loopback_unless_the_user_names_an_interface(ranks, named, expected):
    for _, environment in ranks(2, join_with_stand_ins, free_port(), ["", ""], named):
        assert (environment["GLOO_SOCKET_IFNAME"], environment.get("NCCL_SOCKET_IFNAME")) == expected


def backend_and_sum(device):
    vars(os).pop("memfd_create", None)  # as in conda's Python
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=(group := dist.new_group()))
    return dist.get_backend(group), total.item()


@pytest.mark.parametrize(("options", "backend"), [({}, "shared_memory"), ({"shared_memory": False}, "gloo")])
def test_shared_memory_can_be_turned_off(options, backend):
    assert launch(backend_and_sum, (), ranks=2, device="cpu", timeout=60, **options) == (backend, 3)
