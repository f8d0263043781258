"""Lists what programs may rely on, one promise to a line.

`python -m tests.compatibility.interface` adds new ones to interface.txt. None is ever taken out.
"""

import inspect
import json
import os
import re
import tarfile
import tempfile
from pathlib import Path

import click

import tracker
from tests.compatibility.make_sample import SAMPLES
from tests.support.command_line import ROOT, CommandLine
from tracker.analysis.assessment import Status
from tracker.analysis.findings import Kind, Severity
from tracker.api.watch import Watcher
from tracker.cli import COMMANDS, cli
from tracker.compare import Comparison, Verdict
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
INTEGRATIONS = ROOT / "tracker" / "integrations"


def _callable(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"python {name} takes any {parameter.kind.description}"
        elif parameter.name != "self":
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            need = "needs" if parameter.default is parameter.empty else "takes"
            yield f"python {name} {need} {parameter.name}{where}"


def _members(name, kind, hidden=()):
    members = {**dict.fromkeys(getattr(kind, "__dataclass_fields__", ())), **vars(kind)}
    for member, value in members.items():
        if inspect.isfunction(value) and not member.startswith("_") and member not in hidden:
            yield from _callable(f"{name}.{member}", value)
        elif not member.startswith("_") and member not in hidden:
            yield f"python {name}.{member}"


def python():
    for name in (name for names in tracker._NAMES.values() for name in names):
        value = getattr(tracker, name)
        if inspect.isfunction(value) or name in ("Histogram", "Image", "Text"):
            yield from _callable(f"tracker.{name}", value)
        else:
            yield f"python tracker.{name}"
    yield from _members("Run", tracker.Run, hidden={"declare"})
    yield from _members("Config", tracker.Config)
    yield from _members("Watcher", Watcher)
    yield from _members("Comparison", Comparison)
    for file in INTEGRATIONS.glob("*.py"):  # read, since each imports its framework
        for name in re.findall(r"^class (\w+)", file.read_text(), re.MULTILINE):
            yield f"python tracker.integrations.{file.stem}.{name}"


def command_line():
    for name in COMMANDS:
        yield f"command {name}"
        for parameter in cli.get_command(None, name).params:
            for option in parameter.opts if isinstance(parameter, click.Option) else ():
                yield f"command {name} {option}"
                for choice in getattr(parameter.type, "choices", ()):
                    yield f"command {name} {option} {choice}"
    for page in (ROOT / "docs").glob("*.md"):
        for variable in re.findall(r"TRACKER_(?!TEST)[A-Z_]+", page.read_text()):
            yield f"variable {variable}"


def words():
    for kind in (Kind, Severity, Status, Verdict):
        yield from (f"word {kind.__name__.lower()} {member.value}" for member in kind)


def _fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from () if key in FREE else _fields(item, f"{path}.{key}")


def answers(commands):
    """`commands` runs in a sample's data folder."""
    columns = "FROM duckdb_columns() WHERE schema_name = 'main' AND NOT internal"
    for row in json.loads(commands.here("sql", "--format=json", columns).stdout):
        yield f"view {row['table_name']}.{row['column_name']} {row['data_type']}"
    table = commands.cwd / "old.csv"
    table.write_text("step,loss\n1,2\n")
    for command in JSON_COMMANDS:
        name, *arguments = command.replace(table.name, str(table)).split()
        answer = commands.here(name, *arguments, "--json", code=int(name == "compare")).stdout
        yield from (f"json {name} {field}" for field in _fields(json.loads(answer), ""))


def promises(commands):
    return {*python(), *command_line(), *words(), *answers(commands)}


def main():
    with tempfile.TemporaryDirectory() as home, tarfile.open(min(SAMPLES.iterdir())) as sample:
        sample.extractall(home, filter="data")
        os.environ["TRACKER_DIR"] = f"{home}/data"
        lines = promises(CommandLine(DataFolder.from_environment()))
    lines.update(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    main()
