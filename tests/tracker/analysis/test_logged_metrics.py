"""A run that only logs, or was imported."""

from math import inf, nan

import pytest

from tests.support.waiting import Scene
from tracker.render import terminal
from tracker.runners.probe.events import ExitEvent, MetricsEvent


def logged(rows, steps=None, scene=None):
    scene = scene or Scene(1, steps=0)
    for step, values in zip(steps or range(1, len(rows) + 1), rows, strict=True):
        scene.tell(0, MetricsEvent(step=step, train_step=0, values=values))
    return scene.analysis.assess(scene.now)


@pytest.mark.parametrize(
    ("steps", "count"), [([1, 2, 3], 3), ([0, 1, 2], 3), ([0], 1), ([0, 500, 1000], 1000)]
)
def test_its_steps_are_those_that_it_logged(steps, count):
    run = logged([{"reward": 1}] * len(steps), steps)
    assert (run.steps, run.updates, run.final_loss) == (count, 0, None)
    assert [member.job_step for member in run.members] == [count]
    assert "No step was seen" not in terminal.summary_text(run)


@pytest.mark.parametrize(
    ("loss", "others"),
    [
        ("loss", ["train_loss", "eval_loss", "loss_scale"]),
        ("Loss", ["accuracy"]),
        ("train/loss", ["train/train_loss", "val/loss", "kl_loss"]),
        ("Loss/train", ["Loss/test"]),
        ("train_loss_step", ["train_loss_epoch"]),
        ("trainLoss", ["valLoss"]),
        ("val_loss", ["glossary", "loss_weight"]),
    ],
)
def test_its_loss_is_the_training_loss_under_any_usual_name(loss, others):
    run = logged([dict.fromkeys(others, 7.0) | {loss: value} for value in (0.9, 0.4)])
    assert (run.loss_key, run.final_loss) == (loss, 0.4)


@pytest.mark.parametrize(
    ("key", "values", "found"),
    [
        ("loss", [1, 2, 3], []),
        ("loss", [1, nan, nan], [("error", 2, False)]),
        ("loss", [nan, 1, inf], [("error", 3, False)]),
        ("loss", [1, nan, 1], [("warning", 2, True)]),
        ("val_loss", [1, 1, nan], [("warning", 3, False)]),
        ("precision", [1, 1, nan], [("info", 3, False)]),
    ],
)
def test_a_value_that_is_not_finite_is_noticed(key, values, found):
    run = logged([{"loss": 1.0} | {key: value} for value in values])
    assert [(one.severity, one.job_step, one.resolved) for one in run.findings] == found
    assert all(one.kind == "non_finite" and one.evidence["keys"] == [key] for one in run.findings)


def test_the_message_names_the_other_values_that_are_not_finite(snapshot):
    (found,) = logged([{"loss": 1.0}, {"loss": nan, "accuracy": inf}]).findings
    assert found.evidence["keys"] == ["accuracy", "loss"]
    assert (found.summary, found.evidence["details"], found.advice) == snapshot


def test_a_resume_carries_the_count_on_and_leaves_the_nan_to_the_earlier_attempt():
    scene = Scene(1, steps=0)
    logged([{"loss": 1.0}, {"loss": 1.0}, {"loss": nan}], scene=scene)
    scene.start("again", "rank", pid=200, rank=0, world_size=1, attempt=1)
    scene.tell("again", MetricsEvent(step=2, values={"loss": 0.5}))
    run = scene.analysis.assess(scene.now)
    assert (run.steps, run.final_loss) == (2, 0.5)
    assert [(one.attempt, one.superseded) for one in run.findings] == [(0, True)]


def test_where_the_probe_sees_steps_they_are_what_counts():
    run = logged([{"loss": nan}], [900], Scene(1))
    assert (run.steps, run.loss_key, run.findings) == (3, None, ())


def test_an_imported_file_is_listed_with_its_steps_and_its_loss(cli):
    (cli.cwd / "plain.csv").write_text("step,loss\n1,0.9\n2,0.6\n3,0.4\n")
    (cli.cwd / "broken.csv").write_text("step,loss\n1,0.9\n2,nan\n")
    for name in ("plain", "broken"):
        cli.here("import", str(cli.cwd / f"{name}.csv"))
    query = "SELECT name, steps, final_loss, errors FROM runs ORDER BY steps"
    assert cli.here("sql", "--format=csv", query).stdout.lower().split()[1:] == [
        "broken,2,nan,1",
        "plain,3,0.4,0",
    ]


@pytest.mark.parametrize(("count", "step"), [(1, 1), (50, None)])
def test_its_crash_is_not_put_at_step_one_once_it_has_got_further(count, step):
    scene = Scene(1, steps=0)
    logged([{"reward": 1}] * count, scene=scene)
    scene.tell(0, ExitEvent(code=1))
    [crash] = scene.analysis.assess(scene.now + 60).findings
    assert (crash.kind, crash.step, crash.job_step) == ("crash", step, step)
