"""`tracker compare` and `tracker.assert_equivalent`."""

import re
import shutil

import click
import pytest

import tracker
from tracker.compare import compare_runs
from tracker.compare.result import percent
from tracker.errors import UsageError
from tracker.render.comparison import report_text
from tracker.runners.probe.events import UpdateEvent


@pytest.fixture
def runs(recorded, data):
    arguments = {"plain": "", "same": " renamed", "wrong": " frozen", "other": " shuffled"}
    for name, own in arguments.items():
        shutil.copytree(recorded("classifier", own).path, data.run(name).path, symlinks=True)
        data.run(name).edit(
            UpdateEvent(name=name, config={"model": {"variant": name}, "width": 24})
        )


def test_the_exit_code_is_the_verdict(runs, cli):
    assert "MATCH: same" in cli("compare", "plain", "same", "--map", "a=stem").stdout
    assert cli.json("compare", "plain", "other", code=3)["reason"] == "different_data"
    report = cli.json("compare", "plain", "wrong", code=1)
    assert report["verdict"] == "diverged"
    (finding,) = report["findings"]
    assert (finding["kind"], finding["step"], finding["ranks"]) == ("strategy_divergence", 1, [0])
    assert [d for d in report["differences"] if d["section"] == "config"] == [
        {"section": "config", "key": "traits", "reference": [], "candidate": ["frozen"]},
        {"section": "config", "key": "model.variant", "reference": "plain", "candidate": "wrong"},
    ]


def test_a_bad_request_gets_one_sentence(runs, cli):
    result = cli("compare", "plain", "same", "--map=a", code=2)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    with pytest.raises(UsageError, match="tolerance"):
        tracker.assert_equivalent("plain", "same", tolerance=float("nan"))
    with pytest.raises(UsageError, match="nobody"):
        tracker.assert_equivalent("plain", "nobody")


def test_assert_equivalent_fails_with_the_report_unless_the_runs_match(runs):
    assert tracker.assert_equivalent("plain", "same").verdict == "match"
    with pytest.raises(AssertionError, match=r"(?s)^DIVERGED.*stem\.weight"):
        tracker.assert_equivalent("plain", "wrong")
    with pytest.raises(AssertionError, match=r"^INCONCLUSIVE"):
        tracker.assert_equivalent("plain", "other")


def test_the_report_leads_with_what_differs_and_gives_each_figure_its_unit(recorded, snapshot):
    reference = recorded("classifier", "")
    for arguments in (" summed --accumulate 4", " shuffled"):
        comparison = compare_runs(reference, recorded("classifier", arguments))
        report = click.unstyle(report_text(comparison)).partition("\n\nOther differences")[0]
        assert re.sub(r"\([0-9a-f]{10}\)", "(id)", report) == snapshot


@pytest.mark.parametrize(
    ("fraction", "text"),
    [
        (0.48, "48%"),
        (2e-4, "0.02%"),
        (8.3e-7, "0.000083%"),
        (0.1, "10%"),
        (30, "3,000%"),
        (0, "0%"),
    ],
)
def test_a_percentage_has_two_digits_and_no_exponent(fraction, text):
    assert percent(fraction) == text
