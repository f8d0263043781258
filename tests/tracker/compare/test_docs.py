import re
from pathlib import Path

from tests.support.command_line import ROOT
from tracker.compare import inconclusive
from tracker.compare.causes.divergence import Cause


def test_every_cause_and_reason_is_in_the_manual():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "compare.md").read_text()))
    reasons = re.findall(r'Inconclusive\(\s*"(\w+)"', Path(inconclusive.__file__).read_text())
    assert reasons and listed >= {*reasons, *Cause}
