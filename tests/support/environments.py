"""Environments of their own for heavy tests, built on first use from tests/environments/NAME.toml.

A recipe may have:
  conda      packages from conda-forge, installed by micromamba. Without it, the environment is a
             virtual one that also sees the tests' own packages, torch among them.
  pip        a list of `pip install` argument lists, run in order.
  variables  set while it is built, and for whatever runs in it.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
HOME = Path(os.environ.get("TRACKER_TEST_ENVIRONMENTS") or TESTS.parent / ".environments")


@dataclass(frozen=True)
class Environment:
    prefix: Path
    settings: dict

    @property
    def python(self):
        return self.program("python")

    def program(self, name):
        return str(self.prefix / "bin" / name)

    @property
    def variables(self):
        """For a command in this environment."""
        path = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "PYTHONPATH": ""} | self.settings


def environment(name):
    """The named environment; None is the one that the tests run in."""
    if name is None:
        return Environment(Path(sys.prefix), {})
    recipe = tomllib.loads((TESTS / "environments" / f"{name}.toml").read_text())
    built = Environment(HOME.absolute() / name, recipe.get("variables", {}))
    stamp, contents = built.prefix / "recipe", repr((recipe.get("conda"), recipe.get("pip")))
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != contents:
            _build(built, recipe)
            stamp.write_text(contents)
    return built


def _build(built, recipe):
    def run(*command):
        subprocess.run(command, check=True, env=os.environ | built.variables, cwd=HOME)

    shutil.rmtree(built.prefix, ignore_errors=True)
    if "conda" in recipe:
        if not shutil.which("micromamba"):
            pytest.fail(f"The {built.prefix.name} environment needs micromamba on the PATH.")
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "-qy", "--prefix", built.prefix, *channel, *recipe["conda"])
    else:
        run(sys.executable, "-m", "venv", built.prefix)
        (packages,) = built.prefix.glob("lib/python*/site-packages")
        (packages / "tests.pth").write_text(sysconfig.get_path("purelib"))
    for arguments in recipe.get("pip", ()):
        run(built.python, "-m", "pip", "install", "--quiet", *arguments)


if __name__ == "__main__":
    print(*(environment(name).prefix for name in sys.argv[1:]))
