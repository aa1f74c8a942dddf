"""Failing ranks, failing saves and signals end the job cleanly, and lose nothing."""

import contextlib
import multiprocessing
import os
import pty
import re
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from megapos.train.launch.agent import launch
from megapos.train.launch.liveness import STOP_SIGNALS, StopRequest, stop_requests
from megapos.train.run.preparation import prepared
from megapos.train.settings.compose import compose, stated_keys

from tests.train.faults import Faulty, planted
from tests.train.runs import MEGAPOS, ROOT, assert_same_run, command, metrics, results, train
from tests.train.test_launchers import free_port, torchrun


@pytest.mark.parametrize(
    ("fault", "ranks", "headline"),
    [
        ("raise", 3, "rank 1 failed: KeyError: 'planted'"),
        ("exit", 2, "rank 1 exited with code 3"),
        ("kill", 2, "rank 1 was killed by SIGKILL"),
        ("stall", 2, "rank 1 stalled"),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named_on_top(tmp_path, tiny, fault, ranks, headline):
    before = set(multiprocessing.active_children())
    settings = f"{planted(Faulty, fault=fault, rank=1, start=12)} parallel.tensor={ranks}"
    with pytest.raises(ChildProcessError) as failure:
        train(tmp_path, tiny, settings + " launch.timeout=8" * (fault == "stall"))
    assert str(failure.value).startswith(headline)
    assert set(multiprocessing.active_children()) == before


def sleep_for_ever(device):
    time.sleep(1000)


def test_a_lone_rank_that_stalls_shows_where():
    with pytest.raises(ChildProcessError, match=r"(?s)rank 0 stalled.*sleep_for_ever"):
        launch(sleep_for_ever, (), ranks=1, device="cpu", timeout=0.5)


def signal_a_thread_that_outlives_the_loop(device):
    """Such a thread, like the saver's or gloo's, does not block the signals as a new rank does."""
    loop_has_ended = threading.Event()

    def take_signals():
        loop_has_ended.wait()
        for number in STOP_SIGNALS:
            signal.raise_signal(number)

    with stop_requests():
        (thread := threading.Thread(target=take_signals)).start()
    loop_has_ended.set()
    thread.join()
    return "saved"


def test_a_stop_signal_after_the_loop_does_not_kill_a_rank():
    assert launch(signal_a_thread_that_outlives_the_loop, (), ranks=2, device="cpu") == "saved"


def wait_for_a_stop(device):
    with stop_requests() as request:
        while not request.signal:
            time.sleep(0.01)
    return request.signal


def test_a_stop_that_comes_before_the_ranks_exist_reaches_them():
    assert (
        launch(wait_for_a_stop, (), ranks=2, device="cpu", stop=StopRequest(signal.SIGTERM)) == signal.SIGTERM
    )


SIGNALLED_ON_THE_WAY_OUT = """
import atexit, signal, sys
from megapos.train import cli

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    atexit.register(signal.raise_signal, number)
cli.main(["train", *sys.argv[1:]])
"""


def test_a_stop_signal_does_not_kill_a_launchers_rank_that_is_leaving(tmp_path, tiny):
    launcher = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    program = [sys.executable, "-c", SIGNALLED_ON_THE_WAY_OUT]
    done = command(*tiny, f"run_dir={tmp_path}", program=program, env=os.environ | launcher)
    assert done.returncode == 0, done.stderr


def test_a_restart_goes_on_from_the_last_checkpoint(tmp_path, tiny, capsys):
    fault = planted(Faulty, fault="kill", rank=1, start=36, marker=tmp_path / "marker")
    settings = f"{fault} parallel.tensor=2 checkpoint.every=1 launch.restarts=1"
    restarted = train(tmp_path / "restarted", tiny, settings)
    assert re.match("rank 1 was killed by SIGKILL.*\nRestarting", capsys.readouterr().err)
    assert "Resuming from step" in (restarted / "train.log").read_text()
    assert_same_run(results(restarted), results(train(tmp_path / "unbroken", tiny, settings)), tolerance=0)


def train_with_little_room(device, job, rank):
    from megapos.train.run import loop

    write = loop.Saver._write

    def write_without_room(*arguments):
        if rank == int(os.environ["RANK"]):
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        write(*arguments)

    loop.Saver._write = write_without_room
    loop.train(device, job)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_save_that_finds_no_room_is_reported_and_harms_nothing(tmp_path, tiny, rank):
    train(tmp_path, tiny, "train.stop_at=2")
    overrides = ["parallel.tensor=2", "checkpoint.keep=1", f"run_dir={tmp_path}"]
    with (
        prepared(compose(overrides), stated_keys(overrides)) as job,
        pytest.raises(ChildProcessError, match=rf"could not save step 4 .*rank {rank}: .*File too large"),
    ):
        launch(train_with_little_room, (job, rank), ranks=2, device="cpu")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_2"]
    assert [step for step, _ in metrics(train(tmp_path, tiny))] == [1, 2, 3, 4]


def wait_for_steps(job, folder, count):
    while (
        not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_text().count("\n") < count
    ):
        assert job.poll() is None, job.stdout and job.stdout.read()
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def live_run(folder, overrides, more="", program=(MEGAPOS, "train"), output=subprocess.PIPE):
    """`megapos train`, once it has logged a step. Afterwards none of its processes may be left."""
    words = [*program, *overrides, "train.steps=100000", "parallel.tensor=2", *more.split()]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT, "text": True}
    job = psutil.Popen([*words, f"run_dir={folder}"], cwd=ROOT, start_new_session=True, **pipes)
    try:
        wait_for_steps(job, folder, 1)
        family = job.children(recursive=True)
        yield job
        deadline = time.monotonic() + 60
        while left := [process for process in family if not has_ended(process)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGUSR1, os.killpg), (signal.SIGINT, os.killpg)]
)
def test_a_stop_signal_saves_and_prints_the_command_that_resumes(tmp_path, tiny, number, send):
    with live_run(tmp_path / "my run", tiny) as job:
        send(job.pid, number)
        output = job.communicate(timeout=60)[0]
    assert job.returncode == 128 + number, output
    step = metrics(tmp_path / "my run")[-1][0]
    assert f"Stopped by {number.name} and saved step {step}." in output
    _, _, *overrides = shlex.split(output.partition("Resume with: ")[2].splitlines()[0])
    assert compose(overrides).run_dir == str(tmp_path / "my run")
    train(tmp_path / "my run", overrides, f"train.stop_at={step + 1}")
    assert [step for step, _ in metrics(tmp_path / "my run")] == list(range(1, step + 2))


def test_a_terminal_that_is_closed_ends_the_run_saved(tmp_path, tiny):
    ours, theirs = pty.openpty()
    with live_run(tmp_path, tiny, output=theirs) as job:
        os.close(theirs)
        os.close(ours)
        os.killpg(job.pid, signal.SIGHUP)
        assert job.wait(60) == 128 + signal.SIGHUP
    assert (tmp_path / "latest").read_text() == f"step_{metrics(tmp_path)[-1][0]}\n"


def test_a_run_outlives_its_pipe_and_a_hang_up_under_nohup_and_still_saves_on_ctrl_c(tmp_path, tiny):
    with live_run(tmp_path, tiny, "train.eval_every=5", program=("nohup", MEGAPOS, "train")) as job:
        job.stdout.close()
        os.killpg(job.pid, signal.SIGHUP)
        wait_for_steps(job, tmp_path, len(metrics(tmp_path)) + 30)  # each validation prints a line
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 128 + signal.SIGINT
    assert (tmp_path / "latest").read_text() == f"step_{metrics(tmp_path)[-1][0]}\n"


@pytest.mark.parametrize("launcher", ["megapos", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_a_job_that_was_suspended_for_longer_than_the_timeout_goes_on(tmp_path, tiny, launcher):
    program = (MEGAPOS, "train") if launcher == "megapos" else torchrun(free_port(), "--nproc-per-node=2")
    settings = "launch.timeout=6 parallel.tensor=1 parallel.pipeline=2 checkpoint.every=1"
    with live_run(tmp_path, tiny, settings, program=program) as job:
        family = [job, *job.children(recursive=True)]
        for process in reversed(family):  # the last rank first, so that the other one is waiting for it
            process.suspend()
            time.sleep(0.2)
        time.sleep(6.5)
        for process in family:
            process.resume()
            time.sleep(0.2)
        wait_for_steps(job, tmp_path, len(metrics(tmp_path)) + 10)
        job.terminate()
        output = job.communicate(timeout=60)[0]
    assert "Stopped by SIGTERM and saved" in output


def test_a_second_ctrl_c_stops_at_once(tmp_path, tiny):
    with live_run(tmp_path, tiny, planted(Faulty, fault="stall", start=12)) as job:
        for _ in range(2):
            time.sleep(0.5)
            assert job.poll() is None
            os.killpg(job.pid, signal.SIGINT)
        output = job.communicate(timeout=30)[0]
    assert job.returncode == 130
    assert "Traceback" not in output


def test_a_live_run_keeps_to_loopback_holds_its_folder_and_dies_with_its_parent(tmp_path, tiny):
    with live_run(tmp_path / "live", tiny) as job:
        sockets = [s for process in (job, *job.children(recursive=True)) for s in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} in ({"127.0.0.1"}, {"::1"})
        family = job.children(recursive=True)
        for process in family:  # they keep their sockets, and leave the cores to the other two runs
            process.suspend()
        refused = command("train", *tiny, f"run_dir={tmp_path / 'live'}")
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "in use by a live run" in refused.stderr
        assert len(metrics(train(tmp_path / "beside", tiny, "parallel.tensor=2"))) == 4
        for process in family:
            process.resume()
        job.kill()
