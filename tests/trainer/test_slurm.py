"""What `train` makes of Slurm's variables. `make slurm-test` takes them from Slurm itself."""

import os
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import pytest

from hyper_parallel.config import load_config
from hyper_parallel.errors import ConfigError
from hyper_parallel.launch import launcher as launch
from hyper_parallel.launch.slurm import check_device_binding


def batch_script(nodes, tasks, cpus=64):
    return {
        "ENVIRONMENT": "BATCH",
        "MASTER_ADDR": "node0",
        "SLURM_PROCID": "0",
        "SLURM_NTASKS": str(nodes * tasks),
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_TASKS_PER_NODE": f"{tasks}(x{nodes})",
        "SLURM_CPUS_ON_NODE": str(cpus),
    }


def task(*arguments, **options):
    return batch_script(*arguments, **options) | {"SLURM_STEP_ID": "0"}


def launched(environment, nproc=None):
    """What starts on a host with 8 devices."""
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.multiple(
            launch,
            _device_count=lambda: 8,
            rendezvous_of_launchers=lambda *_: nullcontext("each host"),
            start_local_ranks=lambda _entry, _config, nproc, _restarts, host="this host": f"{nproc} on {host}",
            run_rank=lambda *_: f"one of {os.environ['WORLD_SIZE']}",
        ),
    ):
        return launch.launch("", load_config(None, ["model.path=none"]), nproc)


@pytest.mark.parametrize(
    ("environment", "nproc", "expected", "warning"),
    [
        (task(2, 8), None, "one of 16", ""),
        (task(2, 8), 8, "one of 16", ""),
        (task(2, 1), None, "8 on each host", ""),
        (task(2, 1), 4, "4 on each host", ""),
        (task(1, 1), None, "8 on this host", ""),
        (batch_script(1, 8), None, "8 on this host", ""),
        (batch_script(1, 8), 8, "8 on this host", ""),
        (batch_script(2, 8), 8, "8 on this host", "Put srun before the command"),
        (task(2, 6), None, "one of 12", "so 2 stay idle. Give Slurm --ntasks-per-node=8"),
        (task(2, 8, cpus=8), None, "one of 16", "1 CPUs each"),
        (task(2, 1, cpus=16), None, "8 on each host", "2 CPUs each"),
    ],
)
def test_a_job_gets_its_ranks(environment, nproc, expected, warning, capsys):
    assert launched(environment, nproc) == expected
    shown = capsys.readouterr().err
    assert (warning in shown, shown.count("warning:")) == (True, bool(warning)), shown


@pytest.mark.parametrize(
    ("environment", "nproc", "way_out"),
    [
        (batch_script(2, 8), None, "Put srun before the command"),
        (task(2, 8), 4, "Leave it out, or give Slurm --ntasks-per-node=1"),
        (task(2, 1), 9, "this host has 8"),
    ],
)
def test_a_job_that_cannot_work_is_refused(environment, nproc, way_out):
    with pytest.raises(ConfigError, match=way_out):
        launched(environment, nproc)


@pytest.mark.parametrize(
    ("variable", "value", "option"),
    [
        ("SLURM_GPUS_PER_TASK", "h100:1", "--gpus-per-task"),
        ("SLURM_GPU_BIND", "closest", "--gpu-bind"),
        ("SLURM_NTASKS_PER_GPU", "1", "--ntasks-per-gpu"),
        ("SLURM_TRES_PER_TASK", "cpu=8,gres/gpu=1", "--tres-per-task"),
    ],
)
def test_binding_is_refused_only_where_it_hides_a_neighbours_device(variable, value, option):
    check_device_binding(task(2, 8) | {variable: value}, visible=8)
    check_device_binding(task(2, 1) | {variable: value}, visible=1)
    check_device_binding(batch_script(1, 8) | {variable: value}, visible=2)
    with pytest.raises(ConfigError, match=f"With {option}, .* Replace it with --gpus-per-node=8"):
        check_device_binding(task(2, 8) | {variable: value}, visible=1)


@pytest.mark.parametrize(
    ("line", "is_task"),
    [
        ("bash --norc -ic '{}; true'", False),  # a shell that is typed into
        ("{}", True),
        ("bash -c '{}; true'", True),
        ("bash --norc -ic 'setsid -w bash -mc \"{}; true\"; true'", True),  # like a step from it, with no terminal
    ],
)
def test_only_a_command_typed_into_sruns_shell_is_no_task(line, is_task, tmp_path):
    (tmp_path / "ask.py").write_text(
        "import os, pathlib\n"
        "from hyper_parallel.launch.slurm import as_in_salloc, torchrun_variables\n"
        "pathlib.Path('answer').write_text(str(bool(torchrun_variables(os.environ | as_in_salloc(os.environ)))))"
    )
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as terminal:  # noqa: PTH123
        subprocess.run(
            f"exec {line.format(f'{sys.executable} ask.py')}",
            shell=True,
            preexec_fn=lambda: os.login_tty(os.dup(terminal.fileno())),  # as Slurm starts the first task
            env=os.environ | task(1, 2) | {"SLURM_PTY_PORT": "1"},
            cwd=tmp_path,
            timeout=60,
        )
    assert (tmp_path / "answer").read_text() == str(is_task)


def test_sruns_shell_starts_its_own_ranks():
    shell = task(1, 2) | {"SLURM_PTY_PORT": "1"}
    with mock.patch.multiple(os, getpgrp=lambda: 2, getsid=lambda _: 1, ctermid=lambda: os.devnull):
        assert (launched(shell, 2), launched(shell)) == ("2 on this host", "8 on this host")
