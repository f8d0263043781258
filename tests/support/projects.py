"""A small project in a git repository, whose job logs a value and needs no torch."""

import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tracker.store import Store
from tracker.store.code import setup_of

TRAIN = """\
import argparse
import os

import tracker
from lib import model

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--config")
options = parser.parse_args()
tracker.init(config={"depth": int(os.environ.get("DEPTH", 2))})
tracker.log({"width": model.WIDTH})
"""
MODEL = 'WIDTH = 64\nACTIVATION = "relu"\n'


@dataclass
class Project:
    path: Path

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text))
        return self

    def git(self, *arguments, **options):
        settings = ["user.name=a", "user.email=a@example.com", "protocol.file.allow=always"]
        command = ["git", *(word for one in settings for word in ("-c", one)), *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.path, text=True, **options).strip()

    def commit(self, files):
        self.write(files).git("init", "-q")
        self.git("add", "--force", "--", *files)
        self.git("commit", "-qm", "more")
        return self


def setup(data, reference="latest", attempt=None):
    store = Store(data)
    return setup_of(store, store.resolve(reference).id, attempt)


def texts(recorded):
    return {path: file.text for path, file in recorded.files.items()}


def logs_of(data):
    return b"".join(log.open().read() for run in data.runs() for log in run.logs()).decode()


def record_pair(cli, python):
    """The runs `before` and `after`, between which a little of everything changes."""
    files = {"train.py": TRAIN, "lib/__init__.py": "", "lib/model.py": MODEL}
    project = Project(cli.cwd).commit(files | {"base.yaml": "warmup: 100\n", "more.yaml": "a: 1\n"})
    job = ("--", python, "train.py", "--config", "base.yaml")
    for name, version, more in (("before", "2.5", ()), ("after", "2.6", ("--lr", "0.03"))):
        site = cli.cwd / name / "site-packages"
        (site / f"flash_attn-{version}.dist-info").mkdir(parents=True)
        variables = {"PYTHONPATH": f"{site}:{cli.env['PYTHONPATH']}", "NCCL_ALGO": name}
        cli("run", "--name", name, *job, *more, env=variables)
        changed = MODEL.replace("relu", "gelu") + "# <script>alert(1)</script> \x1b[2J\n"
        project.write({"lib/model.py": changed, "more.yaml": "a: 2\n"})
    return project
