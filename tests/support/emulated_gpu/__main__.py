import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.emulated_gpu.environment import build_emulator_environment

with tempfile.TemporaryDirectory() as directory:
    sys.exit(subprocess.run(sys.argv[1:], env=build_emulator_environment(Path(directory)), check=False).returncode)
