"""A pool of real gloo ranks that tests share, because starting them is the slow part."""

import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import psutil
import pytest
from megapos.train.launch import forks

TIMEOUT = 240
MOST_THREADS = 48  # each group that a test makes leaves threads that poll, and slow down all later tests


def _serve(rank, size, store_path, connection):
    import torch
    import torch.distributed as dist

    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT)
    )
    while True:
        try:
            function, arguments = cloudpickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            torch.manual_seed(0)
            reply = cloudpickle.dumps((True, function(dist.group.WORLD, *arguments)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class Ranks:
    """`ranks(size, function, *arguments)` calls `function(group, *arguments)` on every rank.

    It returns the results in rank order. Torch is seeded with 0 first. The function may be a closure.
    """

    def __init__(self):
        self._pools = {}
        self._folder = tempfile.TemporaryDirectory()

    def __call__(self, size, function, *arguments):
        if size not in self._pools:
            self._pools[size] = self._start(size)
        connections = [connection for _, connection in self._pools[size]]
        for connection in connections:
            connection.send_bytes(cloudpickle.dumps((function, arguments)))
        results = {}
        try:
            while len(results) < size:
                ready = wait([c for rank, c in enumerate(connections) if rank not in results], TIMEOUT)
                if not ready:
                    pytest.fail(f"only ranks {sorted(results)} of {size} answered")
                for connection in ready:
                    rank = connections.index(connection)
                    passed, results[rank] = cloudpickle.loads(connection.recv_bytes())
                    if not passed:
                        pytest.fail(f"rank {rank} of {size} failed:\n{results[rank]}", pytrace=False)
        except BaseException:
            self._stop(size)  # the other ranks may be waiting in a collective
            raise
        if psutil.Process(self._pools[size][0][0].pid).num_threads() > MOST_THREADS:
            self._stop(size)
        return [results[rank] for rank in range(size)]

    def _start(self, size):
        context = forks.context("cpu")
        store_path = os.path.join(tempfile.mkdtemp(dir=self._folder.name), "store")  # noqa: PTH118
        pool = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, store_path, theirs), daemon=True)
            process.start()
            theirs.close()
            pool.append((process, ours))
        return pool

    def _stop(self, size):
        for process, _ in self._pools.pop(size):
            process.kill()
            process.join()

    def close(self):
        for size in list(self._pools):
            self._stop(size)
        self._folder.cleanup()
