"""One command line under every launcher, and sweeps."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from megapos.train import cli
from megapos.train.settings.compose import compose
from megapos.train.storage.sweep import job_folder

from tests.train.faults import Faulty, planted
from tests.train.runs import ROOT, assert_same_run, command, plain_loop, results, train, values

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *options):
    return [
        BIN / "torchrun",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *options,
        "-m",
        "megapos.train",
    ]


@pytest.fixture(autouse=True)
def _no_named_interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


@pytest.mark.slow
def test_two_nodes_agree_on_one_folder_though_one_starts_late(tmp_path, tiny):
    port, nodes = free_port(), []
    for node in range(2):
        launcher = torchrun(port, "--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}")
        nodes.append(subprocess.Popen([*launcher, *tiny, "parallel.zero=1"], cwd=tmp_path))
        time.sleep(2)
    assert [node.wait(200) for node in nodes] == [0, 0]
    (run,) = (tmp_path / "runs").iterdir()
    assert "tensor 1 x data 2" in (run / "train.log").read_text()
    assert_same_run(results(run), plain_loop(tiny))


def test_the_deepspeed_launcher_resumes_a_run_on_its_own_number_of_ranks(tmp_path, tiny):
    launcher = [
        sys.executable,
        BIN / "deepspeed",
        "--num_accelerators=2",
        f"--master_port={free_port()}",
        "--module",
        "megapos.train",
    ]
    train(tmp_path, tiny, "train.stop_at=2")
    done = command(f"run_dir={tmp_path}", program=launcher)
    assert done.returncode == 0, done.stderr
    assert "tensor 1 x data 2" in done.stdout
    assert_same_run(results(tmp_path), plain_loop(tiny))


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_equals_an_unbroken_one(tmp_path, tiny):
    fault = planted(Faulty, fault="kill", rank=1, start=36, marker=tmp_path / "killed").split()
    launcher = torchrun(free_port(), "--nproc-per-node=2", "--max-restarts=1")
    run = tmp_path / "run"
    done = command(*tiny, *fault, "checkpoint.every=1", f"run_dir={run}", program=launcher, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "Resuming from step" in done.stdout
    assert_same_run(results(run), results(train(tmp_path / "unbroken", [*tiny, *fault])))


def test_under_a_launcher_a_mistake_is_reported_once(tmp_path, tiny):
    done = command(
        *tiny, "parallel.data=3", program=torchrun(free_port(), "--nproc-per-node=2"), cwd=tmp_path
    )
    assert done.returncode != 0
    assert done.stderr.count("error: the launcher started 2 ranks, but") == 1


def test_the_slurm_template_requeues_a_run_that_was_told_to_stop(tmp_path, tiny):
    stand_ins = {
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >requeued; fi',
        "srun": """shift; export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1; "$@" &
            while [ ! -s runs/slurm-$SLURM_JOB_ID/metrics.jsonl ] && kill -0 $!; do sleep 0.1; done
            kill -USR1 $!; wait $!""",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = str(os.getpid())
    slurm = {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "a"}
    script = ["bash", ROOT / "scripts/slurm.sbatch"]
    done = command(*tiny, "train.steps=100000", program=script, cwd=tmp_path, env=os.environ | slurm)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "requeued").read_text() == f"requeue {job}\n"
    assert len(list(tmp_path.glob(f"runs/slurm-{job}/checkpoints/step_*"))) == 1


def test_each_job_of_a_sweep_equals_the_same_run_alone(tmp_path, tiny):
    done = command("train", "--multirun", *tiny, "optim.lr=1e-3,3e-3", "parallel.tensor=1,2", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (sweep,) = (tmp_path / "runs").iterdir()
    alone = train(tmp_path / "alone", tiny, "optim.lr=3e-3 parallel.tensor=2")
    assert_same_run(results(sweep / "3"), results(alone), tolerance=0)
    for job, (lr, tensor) in enumerate([(0.001, 1), (0.001, 2), (0.003, 1), (0.003, 2)]):
        loss = values(sweep / str(job), "val_loss")[-1]
        assert f"{job} optim.lr={lr} parallel.tensor={tensor} 4 {loss:.4f}" in " ".join(done.stdout.split())


def test_a_sweep_that_is_run_again_knows_its_jobs_by_their_settings(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    sweep = tmp_path / "sweep"
    cli.main(["train", "-m", *tiny, "optim.lr=1e-3,3e-3", "train.stop_at=2", f"run_dir={sweep}"])
    untouched = (sweep / "0/metrics.jsonl").read_text()
    cli.main(["train", "-m", *tiny, "optim.lr=1e-2,0.003", "train.micro_batch=6", f"run_dir={sweep}"])
    assert "Job 0 (in folder 2)" in capsys.readouterr().out
    assert (sweep / "0/metrics.jsonl").read_text() == untouched
    assert "Resuming from step 2" in (sweep / "1/train.log").read_text()
    for job, lr in {"1": 3e-3, "2": 1e-2}.items():
        assert_same_run(results(sweep / job), plain_loop(tiny, f"optim.lr={lr}"))
    with pytest.raises(SystemExit, match="holds a sweep"):
        cli.main(["train", f"run_dir={sweep}"])
    with pytest.raises(SystemExit, match="holds a run"):
        cli.main(["train", "-m", "optim.lr=1,2", f"run_dir={sweep / '0'}"])


@pytest.mark.parametrize(
    ("change", "swept", "folder"),
    [
        ("", "", "0"),
        ("parallel.data=2 checkpoint.keep=5 launch.restarts=1", "optim.lr", "0"),
        ("parallel.data=2", "parallel.data", "1"),
        ("parallel=data", "parallel", "1"),
        ("parallel.data=2", "experiment", "1"),
        ("optim.weight_decay=0", "train.seed", "1"),
        ("train.steps=9", "train.seed", "1"),
    ],
)
def test_only_a_setting_that_changes_the_result_or_is_swept_makes_another_job(
    tmp_path, change, swept, folder
):
    assert job_folder(tmp_path / "0", compose([]), [], []).name == "0"
    assert job_folder(tmp_path / "0", compose(change.split()), [], swept.split()).name == folder


def test_a_launcher_plugin_gets_the_validation_loss(tmp_path, tiny):
    import cloudpickle

    plugin = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=4", "run_dir=my sweep"]
    done = command("train", *tiny, *plugin, "-m", "train.seed=1", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (result,) = tmp_path.glob("my sweep/.submitit/*/*_result.pkl")
    _, job = cloudpickle.loads(result.read_bytes())
    assert [job.return_value] == values(tmp_path / "my sweep/0", "val_loss")
