"""Makes a sample of what this version stores: `python -m tests.compatibility.make_sample NAME`.

Make one whenever a format changes. A sample that is committed is never changed or removed.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.command_line import ROOT, CommandLine, torchrun
from tracker.logs.compression import compress_logs
from tracker.logs.folder import DataFolder
from tracker.logs.reader import all_events
from tracker.runners.probe.log import SUFFIX, encode, line_of
from tracker.store.views import VIEWS

HERE = Path(__file__).parent
SAMPLES = HERE / "samples"


def record(cli):
    (cli.cwd / "train.py").write_text("")  # so that the job has an uncommitted change
    git = ["git", "-c", "user.name=sample", "-c", "user.email=sample@localhost"]
    for arguments in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *arguments], cwd=cli.cwd, check=True)
    job = shutil.copy(HERE / "job.py", cli.cwd / "train.py").name
    for fault, code in {"none": 0, "drift": 0, "crash": 1, "hang": 124}.items():
        limit = ["--hang-timeout=20", "--on-hang=kill"] if fault == "hang" else []
        options = ["--name", fault, "--tag", "first", *limit]
        cli("run", *options, "--", *torchrun(2, job, fault), code=code)
    job = shutil.copy(HERE / "resumed.py", cli.cwd / "resumed.py").name
    for code in (1, 0):
        cli("run", "--id", "resumed", "--", sys.executable, job, code=code)
    (cli.cwd / "old.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    cli("import", "old.csv")
    cli("tag", "none", "kept", "--name", "healthy", "--note", "Zwei Ränge.")


def without_paths(data, home):
    """Only the runs are kept, with nothing in them of where they were made."""
    places = {home: "/job", sys.prefix: "/venv", sys.base_prefix: "/python", ROOT: "/tracker"}
    places[Path(find_spec("torch").origin).parents[1]] = "/site-packages"
    for folder in data.runs():
        for log in folder.logs():
            text = b"".join(map(encode, all_events(log))).decode()
            for place, neutral in places.items():
                text = text.replace(f"{place}/", f"{neutral}/").replace(f'{place}"', f'{neutral}"')
            log.path.unlink()
            events = [json.loads(line) for line in text.splitlines()]
            lines = (line_of({k: v for k, v in one.items() if k != "crc"}) for one in events)
            (folder.path / (log.name + SUFFIX)).write_bytes(b"".join(lines))
        compress_logs(folder)
    return data.path / "runs"


def answers(cli):
    runs = [run["id"] for run in cli.json("runs")]
    return {
        "views": {view.name: cli.sql(f"FROM {view.name}") for view in VIEWS},
        "findings": {run: cli.json("findings", run) for run in runs},
    }


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(name):
    target = SAMPLES / f"{name}.tar.gz"
    if target.exists():
        sys.exit(f"{target} exists; a sample is never replaced.")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as home:
        recorded = DataFolder(Path(scratch, "data"))
        record(CommandLine(recorded))
        Path(home, "data").mkdir()
        shutil.move(without_paths(recorded, scratch), Path(home, "data", "runs"))
        cli = CommandLine(DataFolder(Path(home, "data")))
        cli("export", *(run["id"] for run in cli.json("runs")), "--output", "runs.zip")
        cli("publish", "--history", "history")
        Path(home, "answers.json").write_text(json.dumps(answers(cli)))
        with tarfile.open(target, "w:gz") as archive:
            for entry in sorted(os.listdir(home)):
                archive.add(Path(home, entry), entry, filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
