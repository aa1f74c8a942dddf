"""Runs functions in processes that believe in GPUs, which the tests' own process must never do.

One server imports torch and DeepSpeed, and forks for each call. This file imports neither at the top,
because the device guard must be loaded first.
"""

import ctypes
import gc
import os
import pickle
import subprocess
import sys
import sysconfig
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

HERE = Path(__file__).parent


def build_device_guard(folder):
    torch, library = Path(sysconfig.get_path("purelib"), "torch"), Path(folder, "device_guard.so")
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{torch}/include",
        f"-L{torch}/lib",
        f"-Wl,-rpath,{torch}/lib",
    ]
    compiler = os.environ.get("CXX", "g++")
    subprocess.run(
        [compiler, *flags, HERE / "device_guard.cpp", "-ltorch_cpu", "-lc10", "-o", library], check=True
    )
    return library


class Server:
    """`server(function, *arguments)` returns what the function does, or raises with its traceback."""

    def __init__(self, folder):
        self._connection, theirs = Pipe()
        command = [sys.executable, "-m", __name__, build_device_guard(folder), str(theirs.fileno())]
        self._process = subprocess.Popen(command, cwd=HERE.parents[1], pass_fds=[theirs.fileno()])
        theirs.close()

    def __call__(self, function, *arguments):
        self._connection.send((function, arguments))
        passed, answer = self._connection.recv()
        if not passed:
            raise ChildProcessError(answer)
        return answer

    def close(self):
        self._connection.close()
        self._process.wait()


def _answer(request, connection):
    try:
        function, arguments = pickle.loads(request)
        connection.send((True, function(*arguments)))
    except BaseException:
        connection.send((False, traceback.format_exc()))
    sys.stdout.flush()
    os._exit(0)


def _serve(library, connection):
    ctypes.CDLL(library)
    os.environ["DS_ACCELERATOR"] = "cuda"
    from tests.rehearsal import fake_cuda

    fake_cuda.pretend()
    for module in ("tests.rehearsal.rank", "megapos.train.run.loop", "deepspeed.compile.backend"):
        __import__(module)
    gc.freeze()
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        if not (child := os.fork()):
            _answer(request, connection)
        if status := os.waitpid(child, 0)[1]:
            connection.send((False, f"the rehearsal died with status {status}"))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
