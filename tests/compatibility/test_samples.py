"""What each released version stored still opens, whole."""

import json
import shutil

import pytest

from tests.compatibility.make_sample import SAMPLES
from tracker.exporters.archive import FORMAT as ARCHIVE_FORMAT
from tracker.history.version import FORMAT as HISTORY_FORMAT
from tracker.runners.probe.events import FORMAT as LOG_FORMAT
from tracker.store.schema import REVISIONS

# Derived wording may improve. Views and findings may also gain columns and fields.
PROSE = {"summary", "advice", "evidence", "reason", "not_checked"}
# Results that a release got wrong, by view and run. What is derived from logs must be right now.
CORRECTED = {("runs", "48c09a8425"): {"steps": 2, "final_loss": 0.25}}

each_sample = pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda p: p.name)


def assert_same(rows, expected, prose, what):
    columns = sorted(set(expected[0] if expected else ()) - prose)

    def spelled(rows):
        return sorted(json.dumps([row[column] for column in columns]) for row in rows)

    assert spelled(rows) == spelled(expected), what


def assert_same_views(cli, home, *options, corrected=CORRECTED):
    views = json.loads((home / "answers.json").read_text())["views"]
    for view, expected in views.items():
        assert expected, view
        expected = [row | corrected.get((view, row["run_id"]), {}) for row in expected]
        answer = cli.here("sql", "--format=json", *options, f"FROM {view}").stdout
        assert_same(json.loads(answer), expected, set() if view == "runs" else PROSE, view)


@each_sample
@pytest.mark.parametrize("kept", ["everything", "logs", "archive", "history"])
def test_a_sample_gives_the_same_rows_and_findings(cli, data, unpack, sample, kept):
    home = unpack(sample)
    findings = json.loads((home / "answers.json").read_text())["findings"]
    if kept != "everything":
        data.path.rename(home / "old")
    if kept == "logs":
        shutil.copytree(home / "old" / "runs", data.path / "runs", symlinks=True)
    elif kept == "archive":
        cli.here("import", str(home / "runs.zip"))
    elif kept == "history":
        cli.here("pull", "--history", str(home / "history"), *findings)

    assert_same_views(cli, home)
    for run, expected in findings.items():
        assert_same(json.loads(cli.here("findings", run, "--json").stdout), expected, PROSE, run)
    assert any(findings.values())
    assert list(data.path.glob("runs/*/media/*.png"))
    assert "drift" in cli.here("compare", "healthy", "drift", code=1).stdout


@each_sample
def test_a_samples_history_is_queried_where_it_lies(cli, unpack, sample):
    home = unpack(sample)
    assert_same_views(cli, home, "--history", str(home / "history"), corrected={})


@each_sample
def test_an_older_store_gains_what_is_now_derived_from_its_logs(cli, unpack, sample):
    unpack(sample)
    query = """SELECT count(*) > 0 AS found, bool_and(job_step IS NOT NULL) AS placed FROM (
        SELECT job_step FROM steps WHERE model IS NOT NULL
        UNION ALL SELECT job_step FROM checkpoints
        UNION ALL SELECT job_step FROM metrics WHERE source <> 'import')"""
    answer = json.loads(cli.here("sql", "--format=json", query).stdout)
    assert answer == [{"found": True, "placed": True}]


def test_the_present_formats_have_a_sample():
    name = f"log{LOG_FORMAT}-store{REVISIONS[-1]}-archive{ARCHIVE_FORMAT}-history{HISTORY_FORMAT}"
    assert (SAMPLES / f"{name}.tar.gz").exists(), (
        f"python -m tests.compatibility.make_sample {name}"
    )
