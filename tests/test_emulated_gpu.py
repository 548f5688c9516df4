"""Runs GPU tests on the emulated device, in processes that preload its runtime."""

import subprocess
import sys

import pytest
import torch

from tests.support.emulated_gpu.environment import ROOT, build_emulator_environment

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run on the real device")

WORKFLOWS = "tests/training/test_gpu_workflows.py"
ARGUMENTS_BY_NAME = {
    "detection": ["tests/support/emulated_gpu/detection_checks.py"],
    "steps": ["tests/training/test_gpu.py", "-k", "muap-lora-True or (replayed and mora)"],
    "models": [WORKFLOWS, "tests/inference/test_device.py", "-k", "every_device"],
    "other workflows": [WORKFLOWS, "-k", "not every_device"],
}


@pytest.mark.parametrize("name", ARGUMENTS_BY_NAME)
def test_gpu_tests_pass_on_the_emulator(name, tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    command = [sys.executable, "-m", "pytest", *options, *ARGUMENTS_BY_NAME[name]]
    environment = build_emulator_environment(tmp_path)
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout.splitlines()[-1]
