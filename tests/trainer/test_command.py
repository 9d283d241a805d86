"""The command line, in processes of its own."""

import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from hyper_parallel.trainer.slurm import torchrun_variables
from tests.support.models import stock_losses, tiny_model
from tests.support.runs import RECORDS, command, metrics_of, run_command, settings, write_records


@pytest.fixture
def overrides(saved_models, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_records(tmp_path / "train.jsonl")
    return settings(saved_models / "llama", tmp_path)


def assert_first_step_took_two_records(folder):
    expected, _ = stock_losses(tiny_model("llama"), [[record] for record in RECORDS[:2]])
    assert metrics_of(folder)[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert (folder / "run/model/model.safetensors").exists()


def test_local_ranks_train_from_a_file_with_overrides(overrides, tmp_path):
    (tmp_path / "job.yaml").write_text("train:\n  steps: 9\n  compile: false\noptimizer:\n  lr: 2e-5\n")
    done = run_command("train", tmp_path / "job.yaml", *overrides, "--nproc", 2, "train.steps=3")
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.split("  ")[0] for line in done.stdout.splitlines() if "tokens/s" in line] == ["step 1/3", "step 3/3"]
    assert "\x1b" not in done.stdout
    assert_first_step_took_two_records(tmp_path)


def test_a_terminal_gets_a_bar(overrides):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command("train", *overrides), stdout=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that it has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "step 13/13  loss ", "tokens/s", "left"))


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_it_joins_ranks_that_a_launcher_started(launcher, overrides, tmp_path):
    from torch.distributed import TCPStore

    # The launcher's store, on loopback. The one that torch would start listens on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    own = {
        "torchrun": lambda rank: {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"},
        "srun": lambda rank: {
            "SLURM_PROCID": rank,
            "SLURM_NTASKS": "2",
            "SLURM_STEP_ID": "0",
            "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        },
    }[launcher]
    ranks = [subprocess.Popen(command("train", *overrides), env=os.environ | shared | own(rank)) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_first_step_took_two_records(tmp_path)


def test_slurm_tasks_are_told_from_batch_scripts():
    job = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "7"}
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[03-07,11],cpu1"}
    assert torchrun_variables(job | step) == {
        "RANK": "9",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "16",
        "MASTER_ADDR": "gpu03",
        "MASTER_PORT": "20217",
    }
    assert torchrun_variables(job) == torchrun_variables(job | step | {"SLURM_STEP_NUM_TASKS": "1"}) == {}


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["--help"], 0, "train"),
        (["train", "--help"], 0, "--nproc"),
        (["train", "model.path=x", "optimizer.lr=abc"], 2, "optimizer.lr"),
        (["train", "model.path=x", "train.stpes=3"], 2, "train.steps"),
        (["train", "model.path=x", "model.generated=bundle"], 2, "not supported yet"),
        (["train", "missing.yaml"], 2, "missing.yaml"),
        (["train", "model.path=x", "--nproc", "0"], 2, "above 0"),
    ],
)
def test_help_and_config_errors_do_not_import_torch(arguments, code, expected):
    script = "import sys; sys.modules['torch'] = None; from hyper_parallel.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == code
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_bad_input_on_every_rank_is_one_message(overrides, tmp_path):
    write_records(tmp_path / "train.jsonl", [{"input_ids": [3, 4, 5, 6], "labels": [-100, -100, -100, 6]}])
    done = run_command("train", *overrides, "data.seq_len=3", "--nproc", 2)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "data.seq_len" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "imed out")])
def test_a_rank_that_dies_or_hangs_ends_the_run(sent, cause, overrides, tmp_path):
    arguments = ["nohup", *command("train", *overrides, "train.steps=1000000", "parallel.timeout_s=10", "--nproc", 2)]
    launcher = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    family = [psutil.Process(launcher.pid)]
    try:
        assert any(line.startswith("step 1/") for line in launcher.stdout)
        family += family[0].children(recursive=True)
        ranks = [process for process in family if process.net_connections()]
        listening = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        launcher.send_signal(signal.SIGHUP)  # which must not be what ends it
        ranks[1].send_signal(sent)
        ranks[0].wait(100)
        with suppress(psutil.NoSuchProcess):
            ranks[1].resume()  # so that the launcher can end it
        _, errors = launcher.communicate(timeout=100)
        assert (launcher.returncode, cause in errors) == (1, True), errors
        assert not any(rank.is_running() for rank in ranks)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
