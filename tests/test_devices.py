import subprocess
import sys
from pathlib import Path

import pytest

SUITES = sorted(Path(__file__).with_name("devices").glob("test_*.py"))


@pytest.mark.deep
@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.stem)
def test_on_the_simulated_device(suite):
    """In a process of its own, since the device changes torch for good."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--simulate", suite]
    result = subprocess.run(command, cwd=suite.parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
