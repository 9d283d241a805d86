"""Every Triton kernel compiles for the cards that users have. It takes no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import require_triton

CAPABILITIES = ("80", "90", "100")


@pytest.mark.one_case_in(3)
def test_every_kernel_compiles_and_has_a_twin_check_that_runs_the_same_binary(tmp_path):
    require_triton()
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("compile_without_a_card.py"), *CAPABILITIES]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert "hyper_parallel.core.kernels.adamw._update" in report["functions"]
    for capability in CAPABILITIES:
        checks, losses = report[capability]["checks"], report[capability]["losses"]
        forgotten = set(report["functions"]) - {name for binary in checks for name in binary["functions"]}
        assert not forgotten, "add a FastKernel that launches these, named triton_..., to USUAL_CASES"
        assert all(binary["target"] == capability and binary["cubin_bytes"] for binary in checks)
        assert losses and {binary["hash"] for binary in losses} <= {binary["hash"] for binary in checks}
        (update,) = (binary for binary in checks if binary["name"].endswith("adamw._update"))
        assert update["wide_loads"], "memory bounds this kernel, so it must load 16 bytes at once"
