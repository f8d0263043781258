"""Lists what the user docs show, and so what programs may rely on.

Each line of interface.txt is a subject and its promises: a command and its options, a view and its
columns. `python -m tests.compatibility.interface` adds new ones. None is ever taken out.
"""

import inspect
import json
import os
import re
import tarfile
import tempfile
from itertools import groupby, product
from pathlib import Path

import click

import tracker
from tests.compatibility.make_sample import SAMPLES
from tests.support.command_line import ROOT, CommandLine
from tracker.analysis.assessment import Status
from tracker.analysis.findings import Severity
from tracker.api.watch import Watcher
from tracker.cli import COMMANDS, cli
from tracker.compare import Comparison, Verdict
from tracker.detectors.catalogue import KINDS
from tracker.logs.folder import DataFolder

PINNED = Path(__file__).with_name("interface.txt")
FREE = {"config", "summary", "metrics", "provenance", "evidence"}  # their keys depend on the run
JSON_COMMANDS = (
    "runs",
    "show drift",
    "findings drift",
    "status hang",
    "layout drift",
    "compare healthy drift",
    "import old.csv",
)
FOR_CONTRIBUTORS = {"architecture.md", "log-format.md", "compatibility.md"}
PAGES = [page for page in ROOT.glob("docs/**/*.md") if page.name not in FOR_CONTRIBUTORS]
DOCS = "".join(page.read_text() for page in [ROOT / "README.md", *PAGES])
CODE = " ".join(re.findall(r"```python.*?```|`[^`\n]+`", DOCS, re.DOTALL))


def is_shown(name):
    return not name.startswith("_") and re.search(rf"\b{name}\b", CODE)


def _arguments(name, function):
    """`step@2` may be given by position, and `*` and `**` take anything."""
    parameters = inspect.signature(function).parameters.values()
    for place, one in enumerate(one for one in parameters if one.name != "self"):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"python {name}()", "*" if one.kind is one.VAR_POSITIONAL else "**"
        elif is_shown(one.name):
            where = "" if one.kind is one.KEYWORD_ONLY else f"@{place}"
            yield f"python {name}()", one.name + where


def _members(name, holder, members):
    for member in filter(is_shown, members):
        yield f"python {name}", member
        value = getattr(holder, member, None)
        if inspect.isfunction(value) or member in ("Histogram", "Image", "Text"):
            yield from _arguments(f"{name}.{member}", value)


def python():
    yield from _members("tracker", tracker, (n for names in tracker._NAMES.values() for n in names))
    for kind in (tracker.Run, tracker.Config, Watcher, Comparison):
        members = {*getattr(kind, "__dataclass_fields__", ()), *vars(kind)} - {"declare"}
        yield from _members(kind.__name__, kind, members)
    for file in ROOT.glob("tracker/integrations/*.py"):  # read, since each imports its framework
        for name in filter(is_shown, re.findall(r"^class (\w+)", file.read_text(), re.MULTILINE)):
            yield "python tracker.integrations", f"{file.stem}.{name}"


def command_line():
    for name in COMMANDS:
        yield "commands", name
        for option in cli.get_command(None, name).params:
            if isinstance(option, click.Option) and not option.hidden:
                choices = [f"={choice}" for choice in getattr(option.type, "choices", ())]
                for flag, choice in product(option.opts, choices or [""]):
                    yield f"command {name}", flag + choice
    yield from (("variables", name) for name in re.findall(r"TRACKER_(?!TEST)[A-Z_]+", DOCS))


def words():
    yield from (("kinds", kind) for kind in KINDS)
    for name, values in {"severities": Severity, "statuses": Status, "verdicts": Verdict}.items():
        yield from ((name, member.value) for member in values)


def _fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path, key
            yield from () if key in FREE else _fields(item, f"{path}.{key}")


def answers(commands):
    """`commands` runs in a sample's data folder."""
    columns = "FROM duckdb_columns() WHERE schema_name = 'main' AND NOT internal"
    for row in json.loads(commands.here("sql", "--format=json", columns).stdout):
        yield f"view {row['table_name']}", f"{row['column_name']} {row['data_type']}"
    table = commands.cwd / "old.csv"
    table.write_text("step,loss\n1,2\n")
    for command in JSON_COMMANDS:
        name, *arguments = command.replace(table.name, str(table)).split()
        answer = commands.here(name, *arguments, "--json", code=int(name == "compare")).stdout
        yield from _fields(json.loads(answer), f"json {name}")


def promises(commands):
    return {*python(), *command_line(), *words(), *answers(commands)}


def pinned():
    lines = (line.partition(": ") for line in PINNED.read_text().splitlines())
    return {(subject, one) for subject, _, rest in lines for one in rest.split("; ")}


def main():
    with tempfile.TemporaryDirectory() as home, tarfile.open(min(SAMPLES.iterdir())) as sample:
        sample.extractall(home, filter="data")
        os.environ["TRACKER_DIR"] = f"{home}/data"
        found = sorted(promises(CommandLine(DataFolder.from_environment())) | pinned())
    subjects = groupby(found, key=lambda promise: promise[0])
    lines = (f"{subject}: {'; '.join(one for _, one in own)}\n" for subject, own in subjects)
    PINNED.write_text("".join(lines))


if __name__ == "__main__":
    main()
