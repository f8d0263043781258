"""Runs the demo, the tests or the linters, in a .venv that it builds when needed.

python dev.py demo [OPTIONS OF tracker demo]
python dev.py test [OPTIONS OF pytest]
python dev.py cuda [OPTIONS OF pytest]
python dev.py frameworks [OPTIONS OF pytest]
python dev.py heavy [OPTIONS OF pytest]
python dev.py lint
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
OLDEST_PYTHON = (3, 11)
TORCH = "torch==2.13.0"  # the version that the tests are run on; the package accepts a range


def run(*command: str, cwd: Path | None = ROOT) -> int:
    path = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    process = subprocess.Popen(command, cwd=cwd, env={**os.environ, "PATH": path})
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:  # the command got it too, and decides when to end
            continue


def install(*requirements: str) -> None:
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if run(*pip, *requirements) and run(*pip, *requirements):
        sys.exit(f"dev.py: pip could not install {requirements[-1]}; its reason is above.")


def set_up(extras: str) -> None:
    """Install the checkout with these extras, unless .venv has it as pyproject.toml now stands."""
    recipe = f"{ROOT} {TORCH} ".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-{extras}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists() and Path(PYTHON).exists():
        return
    print(f"Setting up {VENV}, which takes a few minutes the first time.", file=sys.stderr)
    is_usable = Path(PYTHON).exists() and (VENV / "bin" / "pip").exists()
    if not is_usable and run(sys.executable, "-m", "venv", "--clear", str(VENV)):
        sys.exit("dev.py: this Python cannot make a virtual environment; its reason is above.")
    install(TORCH)
    install(TORCH, "--editable", f".[{extras}]")
    stamp.touch()


def demo(arguments: list[str]) -> int:
    set_up("demo")
    code = run(str(VENV / "bin" / "tracker"), "demo", *arguments, cwd=None)
    if not code:
        activate = os.path.relpath(VENV / "bin" / "activate")
        print(f"To put `tracker` on your PATH: source {activate}")
    return code


def test(arguments: list[str]) -> int:
    set_up("demo,dev")
    return run(PYTHON, "-m", "pytest", "--numprocesses=2", *arguments)


def cuda(arguments: list[str]) -> int:
    """Jobs on a CUDA build of torch, of about 6 GB, with a stand-in for the GPU. It needs g++."""
    return test(["-m", "cuda", *arguments])


def heavy(arguments: list[str]) -> int:
    """The slow tests, and those that need a framework's environment, a cluster or a server."""
    return test(["-m", "heavy", *arguments])


def frameworks(arguments: list[str]) -> int:
    """The heavy tests of the frameworks that people use most, in pinned environments."""
    names = "lightning or fabric or transformers or accelerate or trainers or deepspeed or fsdp1"
    return heavy(["-k", f"({names} or lora or trl) and not (ray or distilgpt2)", *arguments])


def lint(arguments: list[str]) -> int:
    set_up("demo,dev")
    checks = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"])
    return max(abs(run(PYTHON, "-m", *check, *arguments)) for check in checks)


def main() -> int:
    tasks = {task.__name__: task for task in (demo, test, cuda, frameworks, heavy, lint)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        print(__doc__, file=sys.stderr)
        return 2
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("dev.py: tracker needs Python 3.11 or newer, though a job may run on 3.9.")
    return tasks[sys.argv[1]](sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
