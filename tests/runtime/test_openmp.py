"""The spin count that torch's OpenMP runtime gets, as it reports under OMP_DISPLAY_ENV."""

import os
import re
import subprocess
import sys

import pytest

PYTHON_CALL = """
import os, muap_fast
environment = dict(os.environ)
try:
    muap_fast.load("absent/run/directory")
except muap_fast.MuapError:
    assert os.environ.get("GOMP_SPINCOUNT") == environment.get("GOMP_SPINCOUNT")
    print("restored")
"""


def run_python(*arguments, **variables):
    """Returns the standard output, and the spin count of the first OpenMP runtime that the process loads."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    environment |= {"OMP_DISPLAY_ENV": "verbose", **variables}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    return process.stdout, int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", process.stderr)[1])


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, 3000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_python_api_limits_spinning_unless_the_user_chose_a_policy(variables, expected):
    assert run_python("-c", PYTHON_CALL, **variables) == ("restored\n", expected)


def test_command_limits_spinning():
    _, spin_count = run_python(
        "-m", "muap_fast", "predict", "absent/run/directory", "--data", "a.csv", "--output", "b.csv"
    )
    assert spin_count == 3000
