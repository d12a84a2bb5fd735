"""Run the unit tests of the pages' modules, in `unit/`, on Node.js."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("node"), reason="node is not on PATH")
def test_unit_tests_pass():
    paths = sorted(Path(__file__).parent.glob("unit/*.test.js"))
    process = subprocess.run(["node", "--test", *paths], capture_output=True, encoding="utf-8")
    assert paths and process.returncode == 0, process.stdout + process.stderr
