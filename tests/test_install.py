"""The package as users install it: from a wheel, an sdist or a git URL, in a new environment outside the checkout.

The new environment reuses this one's dependencies, which are gigabytes, but not its copy of muap-fast.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.training_processes import find_free_port

pytest.importorskip("build")
ROOT = Path(__file__).parents[1]
INSTALL_SOURCES = os.environ.get("MUAP_TEST_INSTALLS", "wheel").split()
ENVIRONMENT_WITHOUT_PYTHONPATH = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, env=ENVIRONMENT_WITHOUT_PYTHONPATH, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """`build` makes the wheel from the sdist, so the sdist is checked too."""
    source_tree = tmp_path_factory.mktemp("package") / "tree"
    shutil.copytree(
        ROOT, source_tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    )
    run_command("git", "init", "-q", cwd=source_tree)
    run_command("git", "add", "-A", cwd=source_tree)
    run_command(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "Test", cwd=source_tree
    )
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source_tree)
    return {
        "wheel": next(source_tree.glob("dist/*.whl")),
        "sdist": next(source_tree.glob("dist/*.tar.gz")),
        "git": f"git+file://{source_tree}",
    }


def test_wheel_contains_only_the_two_packages(distributions):
    names = zipfile.ZipFile(distributions["wheel"]).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"muap_fast", "muap_kernels"}
    assert {"muap_kernels/csrc/cublaslt.cu", "muap_fast/sweep/recipes/demo.yaml", "muap_fast/py.typed"} <= set(names)
    assert any(name.endswith(".jinja") for name in names)


@pytest.mark.parametrize("source", INSTALL_SOURCES)
def test_installed_package_runs_the_demo(distributions, source, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    muap = environment / "bin/muap"
    packages = next(environment.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # Nested .pth files aren't read.
    pip_flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run_command(python, "-m", "pip", "install", *pip_flags, distributions[source], cwd=tmp_path)
    module_paths = run_command(
        python, "-c", "import muap_fast, muap_kernels; print(muap_fast.__file__, muap_kernels.__file__)", cwd=tmp_path
    )
    assert module_paths.count(str(packages)) == 2

    run_command(muap, "train", "--max-steps", "2", "--output", "run", cwd=tmp_path)
    launcher = [python, "-m", "deepspeed.launcher.runner", "--num_gpus", "1", "--master_port", find_free_port()]
    run_command(
        *launcher, "--module", "muap_fast", "train", "--resume", "--output", "run", "--max-steps", "4", cwd=tmp_path
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["steps"] == 4
