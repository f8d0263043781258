"""Environments of their own for heavy tests, built on first use from tests/environments/NAME.toml.

A recipe may have:
  conda      packages from conda-forge, installed by micromamba. Without it, the environment is a
             virtual one that also sees the tests' own packages, torch among them.
  pip        a list of `pip install` argument lists, run in order.
  variables  set while it is built, and for whatever runs in it.

NAME.txt beside it pins every package that pip installs, indirect ones too. The environments that CI
builds have one; `python -m tests.support.environments NAME` writes it, with the newest versions.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

TESTS = Path(__file__).parents[1]
RECIPES = TESTS / "environments"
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
    recipe, pins = _recipe(name), RECIPES / f"{name}.txt"
    built = Environment(HOME.absolute() / name, recipe.get("variables", {}))
    stamp, contents = built.prefix / "recipe", repr((recipe.get("conda"), recipe.get("pip")))
    if pins.exists():
        contents += pins.read_text()
        recipe["pip"] = [[*arguments, "--constraint", pins] for arguments in recipe["pip"]]
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != contents:
            _build(built, recipe)
            stamp.write_text(contents)
    return built


def _recipe(name):
    return tomllib.loads((RECIPES / f"{name}.toml").read_text())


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


def pin(name):
    recipe = _recipe(name)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--dry-run", "--ignore-installed"]
    command = [*pip, "--report=-", *(word for words in recipe["pip"] for word in words)]
    report = subprocess.check_output(command, env=os.environ | recipe.get("variables", {}))
    packages = (package["metadata"] for package in json.loads(report)["install"])
    # Without a local version such as `+cpu`, which only some indexes have.
    lines = sorted(f"{one['name'].lower()}=={one['version'].partition('+')[0]}" for one in packages)
    (RECIPES / f"{name}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        pin(name)
