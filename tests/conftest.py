"""Fixtures and settings that every test directory shares."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
BROWSER_TIMEOUT_MILLISECONDS = 60_000
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]

# Native thread pools spin while they wait for a busy core, which can multiply a test's CPU time by
# ten. The libraries read these variables on import, so this module imports them only in fixtures.
os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, "1"))
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
# A shell's background job ignores SIGINT, and the subprocesses of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Resolve `-n auto` to one worker per core, or to no workers if a single file is selected."""
    paths = {argument.partition("::")[0] for argument in config.args}
    is_single_file = len(paths) == 1 and paths.pop().endswith(".py")
    return 0 if is_single_file else os.process_cpu_count()


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory):
    """A function that builds a directory once per test run, for all pytest-xdist workers.

    `build_shared_directory(name, write_contents)` returns the directory called `name`. The first
    worker to request it calls `write_contents(directory)`, and the others block until that returns.
    Tests must not modify the directory: one that needs to write copies it to `tmp_path`.
    """
    base_directory = tmp_path_factory.getbasetemp()
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    root_directory = (base_directory.parent if is_worker else base_directory) / "shared"
    root_directory.mkdir(exist_ok=True)

    def build_directory(name, write_contents):
        directory, completion_marker = root_directory / name, root_directory / f"{name}.complete"
        with FileLock(root_directory / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # the output of a failed attempt
                directory.mkdir()
                write_contents(directory)
                completion_marker.touch()
        return directory

    return build_directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty replacement for the user's cache directory."""
    directory = tmp_path_factory.getbasetemp() / f"cache-{os.urandom(4).hex()}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def data():
    """The directory of the public evaluation sets, from the environment variable `MIEN_DATA`."""
    if "MIEN_DATA" not in os.environ:
        pytest.skip("set MIEN_DATA to the directory of the public evaluation sets")
    return Path(os.environ["MIEN_DATA"])


@pytest.fixture(scope="session")
def run_cli():
    """A function that runs `mien` with `arguments` in a subprocess, and captures its output."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "mien", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", **options)

    return run_command


@pytest.fixture(scope="session")
def demo_clip(build_shared_directory):
    """The clip that `mien demo` renders. `mien.demo.SCRIPT` is its ground truth."""
    from mien.demo import write_demo_clip

    def write_clip(directory):
        write_demo_clip(directory / "demo.mp4")

    return build_shared_directory("demo", write_clip) / "demo.mp4"


@pytest.fixture(scope="session")
def puppet():
    """A renderer of the demo portrait at half size, for any pose and expression."""
    import cv2

    from mien.demo import portrait
    from mien.demo.puppet import Puppet

    return Puppet(cv2.resize(portrait(), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium, driven by Playwright."""
    from playwright.sync_api import expect, sync_playwright

    if not (executable_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=BROWSER_TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)
