import json

from tests.support.history import log_of_every_kind
from tests.support.writing import WrittenRun


def test_it_shows_the_config_last_metrics_coverage_and_findings(cli, data):
    config = {"optimizer": {"lr": 0.01, "betas": [0.9, 0.99]}}
    run = WrittenRun(data, "vit", ranks=3, config=config, command=["python", "my train.py"])
    log_of_every_kind(log_of_every_kind(run.step(2)).step(2, drifted=[2])).end()

    text = " ".join(cli.here("show", "vit").stdout.split())
    for fact in ("optimizer.lr 0.01", "accuracy 0.5", "python 'my train.py'", "replica_desync"):
        assert fact in text
    shown = json.loads(cli.here("show", "vit", "--json").stdout)
    assert (shown["id"], shown["config"]) == (run.id, config)
    assert shown["metrics"] == {"accuracy": 0.5, "tokens": 100}
    assert shown["coverage"]["ranks_recorded"] == len(shown["ranks"]) == 3
    assert [(found["step"], found["ranks"]) for found in shown["findings"]] == [(3, [2])]


def test_a_run_is_named_by_its_id_a_prefix_its_name_or_latest(cli, data):
    for run_id, name in [("abc1", "same"), ("abd2", "same"), ("ffff", "abc1")]:
        WrittenRun(data, name, run_id=run_id).end()
    for reference, run_id in {
        "abc1": "abc1",
        "abd": "abd2",
        "same": "abd2",
        "latest": "ffff",
    }.items():
        assert json.loads(cli.here("show", reference, "--json").stdout)["id"] == run_id
    for reference, cause in {"ab": "abd2 and abc1", "": "no run", "../runs/ffff": "no run"}.items():
        refused = cli.here("show", reference, "--json", code=2)
        assert cause in refused.stderr and refused.stderr.count("\n") == 1 and not refused.stdout
