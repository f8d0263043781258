import sys

import pytest
from click.testing import CliRunner

from tests.support.command_line import ROOT
from tests.support.scripts import Scripts
from tracker.cli import cli as tracker
from tracker.demo.scenarios import SCENARIOS


def test_the_demo_trains_under_torchrun_and_names_the_rank_that_drifts(data, cli):
    (cli.cwd / "tracker.py").write_text("raise SystemExit('the user\\'s own file')")
    done = Scripts(data).start([sys.executable, "-P", "-m", "tracker", "demo"])
    (cli.cwd / "tracker.py").unlink()
    assert "replica_desync at step 25" in done.stderr
    assert "tracker dashboard" in done.stdout
    assert cli.sql("SELECT name, status, world_size FROM runs ORDER BY started_at") == [
        {"name": name, "status": "finished", "world_size": 3} for name in ("healthy", "drifting")
    ]
    alarms = cli.sql("""
        SELECT name, kind, step, findings.ranks FROM findings JOIN runs USING (run_id)
        WHERE severity = 'error'
    """)
    assert alarms == [{"name": "drifting", "kind": "replica_desync", "step": 25, "ranks": [2]}]


def test_the_list_and_the_manual_name_every_scenario():
    listed = CliRunner().invoke(tracker, ["demo", "--list"]).stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == list(SCENARIOS)
    page = (ROOT / "docs" / "demo.md").read_text()
    assert [name for name in SCENARIOS if f"| `{name}` |" not in page] == []


def test_an_unknown_scenario_is_answered_with_the_known_ones(data):
    done = CliRunner().invoke(tracker, ["demo", "drifts"])
    assert done.exit_code == 2 and "choose from drift, " in done.stderr


@pytest.mark.parametrize(("module", "package"), [("torch", "torch"), ("sklearn", "scikit-learn")])
def test_a_missing_library_is_named_before_anything_runs(data, monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    done = CliRunner().invoke(tracker, ["demo"])
    assert done.exit_code == 2 and f"`pip install {package}`" in done.stderr
    assert data.runs() == []


def test_a_driver_that_saves_its_untrained_model_is_caught(cli):
    cli("demo", "stale-driver")
    (found,) = [f for f in cli.json("findings", "latest") if f["severity"] == "error"]
    assert found["kind"] == "stale_checkpoint" and "initial weights" in found["summary"]
