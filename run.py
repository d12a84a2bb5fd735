"""Run a command in the project's virtual environment, which is created on first use.

python3 run.py mien demo
python3 run.py pytest
"""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT_DIRECTORY / ".venv"
SCRIPTS_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
LOCK_PATH = ROOT_DIRECTORY / "requirements.lock"
PYTHON_VERSION = (ROOT_DIRECTORY / ".python-version").read_text().strip()


def find_python_command() -> list[str]:
    """Return a command that starts Python `PYTHON_VERSION`, preferring the running interpreter."""
    for command in ([sys.executable], [f"python{PYTHON_VERSION}"], ["py", f"-{PYTHON_VERSION}"]):
        if get_python_version(command) == PYTHON_VERSION:
            return command
    sys.exit(f"mien requires Python {PYTHON_VERSION}. Install it, and run this command again.")


def get_python_version(command: list[str]) -> str:
    """Return the version that `command` starts, such as "3.14", or "" if it starts none."""
    if not shutil.which(command[0]):
        return ""
    script = "import sysconfig; print(sysconfig.get_python_version())"
    return subprocess.run([*command, "-c", script], capture_output=True, text=True).stdout.strip()


def install_project(extras: str) -> None:
    """Install mien with `extras`, such as "[dev]", unless the locked versions are installed."""
    stamp_path = VENV_DIRECTORY / f"installed{extras}"
    if stamp_path.exists() and stamp_path.read_bytes() == LOCK_PATH.read_bytes():
        return
    print("Installing into .venv (once)...", file=sys.stderr)
    python = str(SCRIPTS_DIRECTORY / "python")
    has_pip = shutil.which("pip", path=SCRIPTS_DIRECTORY)
    if not has_pip or get_python_version([python]) != PYTHON_VERSION:
        venv_command = [*find_python_command(), "-m", "venv", "--clear", VENV_DIRECTORY]
        if subprocess.call(venv_command):
            sys.exit("Could not create .venv; see the error above.")
    pip_command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    requirements = ["--constraint", LOCK_PATH, "--editable", f".{extras}"]
    if subprocess.call([*pip_command, *requirements], cwd=ROOT_DIRECTORY):
        sys.exit("pip failed; see the error above. docs/install.md lists the supported systems.")
    shutil.copyfile(LOCK_PATH, stamp_path)


def main() -> None:
    """Install the project if necessary, and run the command in `sys.argv`."""
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    command, *arguments = sys.argv[1:]
    install_project("" if command == "mien" else "[dev]")
    if not (executable := shutil.which(command, path=SCRIPTS_DIRECTORY)):
        sys.exit(f"{command}: no such executable in .venv")
    with subprocess.Popen([executable, *arguments]) as process:
        # The child process also receives SIGINT, and may need time to save its results.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
