"""Runs the tests of the simulated device in a process of their own."""

import subprocess
import sys

import pytest

from tests.accelerator.device import SUPPORTED

GROUPS = {
    "contract": ["tests/test_contract.py"],
    "counts": ["tests/accelerator"],
    "others": ["tests/core", "tests/functional", "tests/toolchain/test_training.py"],
    "skipping": ["tests/skipping"],
}


@pytest.mark.skipif(not SUPPORTED, reason="this torch cannot add a device written in Python")
@pytest.mark.parametrize("tests", GROUPS.values(), ids=GROUPS)
def test_on_the_simulated_device(tests, pytestconfig):
    command = [sys.executable, "-m", "pytest", "--accelerator", "-q", "--tb=short", *tests]
    command += ["--maxfail=10", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
