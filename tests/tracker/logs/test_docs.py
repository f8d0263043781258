import re

from tests.support.command_line import ROOT
from tracker.runners.probe import limits
from tracker.store import query_sandbox as sandbox

PAGE = (ROOT / "docs" / "reliability.md").read_text()


def test_the_limits_are_those_of_the_code():
    stated = re.findall(r"\| (\d[\d,]*)[ \w]* \|", PAGE.partition("## Limits")[2])
    values = {name: value for name, value in vars(limits).items() if name.isupper()}
    media = (ROOT / "docs" / "media.md").read_text().partition("## Limits")[2]
    assert f"| {values.pop('TABLE_ROWS'):,} |" in media
    assert f"| {values.pop('FILE_BYTES') >> 20} MiB |" in media
    assert f"| {values.pop('SAVED_FILES'):,}, and {values.pop('SAVED_BYTES') >> 30} GiB" in media
    assert stated == [f"{v >> 20 if n.endswith('BYTES') else v:,}" for n, v in values.items()]
    assert f"after {sandbox.SECONDS:g} s or {sandbox.MEMORY_BYTES >> 30} GiB" in PAGE


def test_every_test_that_is_named_exists():
    named = re.findall(r"`([\w/]+/test_\w+\.py)`", PAGE)
    assert named and [name for name in named if not (ROOT / "tests" / name).is_file()] == []
