import re
import subprocess
import sys

from tests.support.command_line import ROOT
from tracker.analysis import phrases
from tracker.exporters import archive
from tracker.importers import limits
from tracker.importers.tables import column_names as names

PAGE = (ROOT / "docs" / "import-export.md").read_text()


def without_ids(lines):
    return [re.sub(r"\([0-9a-f]{10}\)", "(ID)", line) for line in lines]


def test_the_examples_print_what_the_page_shows(cli):
    shown = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).splitlines()
    commands = [line[2:] for line in shown if line.startswith("$ ")]
    script = "\n".join(['tracker() { "$0" -m tracker "$@" 2>&1; }', *commands])
    command = ["bash", "-c", script, sys.executable]
    printed = subprocess.check_output(command, cwd=cli.cwd, env=cli.env, text=True).splitlines()
    assert without_ids(printed) == without_ids(line for line in shown if line[:2] != "$ ")
    assert (cli.cwd / "metrics.parquet").is_file()


def test_the_column_names_are_those_of_the_code():
    table = PAGE.partition("### Column names")[2].partition("###")[0]
    listed = {
        role: {names.bare(name) for name in re.findall("`(.+?)`", cell)}
        for role, cell in re.findall(r"\| (.+) \| (`.+) \|", table)
    }
    assert listed == {
        "Step": set(names.STEP) - names.MAYBE_STEP,
        "Step, only if it rises": names.MAYBE_STEP,
        "Time": set(names.TIME),
        "Run": set(names.RUN_ID + names.RUN_NAME),
        "Key": set(names.KEY),
        "Value": set(names.VALUE),
        "Series": set(names.SERIES),
        "Trial": set(names.TRIAL),
    }


def test_the_limits_are_those_of_the_code():
    stated = re.findall(r"\d[\d,]*(?: [MG]iB)?", PAGE.partition("## Limits")[2])
    sizes = limits.TABLE_BYTES, limits.RECORD_BYTES, archive.MAX_BYTES
    counts = limits.TABLE_ROWS, limits.KEYS, limits.NESTING, limits.RANKS, archive.MAX_FILES
    assert sorted(stated) == sorted([*map(phrases.size, sizes), *(f"{n:,}" for n in counts)])
