import re
import subprocess
import sys

from tests.support.command_line import ROOT
from tracker.exporters import archive
from tracker.importers import limits
from tracker.importers.tables.column_names import KNOWN, bare
from tracker.logs.folder import DataFolder

PAGE = (ROOT / "docs" / "import-export.md").read_text()


def test_the_example_moves_a_run_to_another_data_folder(cli):
    [example] = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    script = f'tracker() {{ "$0" -m tracker "$@"; }}\n{example}'
    subprocess.run(["bash", "-ec", script, sys.executable], cwd=cli.cwd, env=cli.env, check=True)
    assert len(DataFolder(cli.cwd / "elsewhere").runs()) == 1
    assert (cli.cwd / "metrics.parquet").is_file()


def test_every_column_name_with_a_meaning_is_listed():
    assert {bare(name) for name in re.findall(r"`([\w/]+)`", PAGE)} >= KNOWN


def test_the_limits_are_those_of_the_code():
    stated = re.findall(r"\d[\d,]*(?: [MG]iB)?", PAGE.partition("## Limits")[2])
    sizes = limits.TABLE_BYTES, limits.RECORD_BYTES, archive.MAX_BYTES
    counts = limits.TABLE_ROWS, limits.KEYS, limits.NESTING, limits.RANKS, archive.MAX_FILES
    assert sorted(stated) == sorted([*map(limits.size, sizes), *(f"{n:,}" for n in counts)])
