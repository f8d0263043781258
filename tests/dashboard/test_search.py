from dataclasses import replace
from datetime import datetime

import pytest

from tracker.analysis.assessment import Status
from tracker.dashboard import search
from tracker.store import RunRow

RUN = RunRow(
    id="a1",
    name="Baseline",
    project=None,
    group=None,
    status=Status.FINISHED,
    world_size=4,
    steps=100,
    started_at=datetime(2026, 3, 4, 5, 6),
    ended_at=None,
    final_loss=0.5,
    layout="dp4",
    tags=["paper"],
    notes="warm restart",
    archived=False,
    config={"lr": 0.001, "model": {"name": "ViT", "heads": 8}, "steps": 1000, "warmup": "auto"},
    summary={"accuracy": 0.9},
    errors=0,
    warnings=0,
)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("", True),
        ("baseline PAPER restart vit", True),
        ("baseline other", False),
        ("lr<0.01 accuracy>=0.9 ranks=4", True),
        ("lr < 0.01", True),
        ("lr=1e-3", True),
        ("lr>0.01", False),
        ("model.name!=vit", False),
        ("depth<3", False),
        ("lr==0.001 LR=0.001", True),
        ("steps=1000 steps=100 config.steps=1,000", True),
        ("steps!=1000", False),
        ("heads=8", True),
        ("warmup>5", False),
        ("warmup=auto", True),
        ('"warm restart"', True),
        ('"restart warm"', False),
        ("started=2026-03-04 started>2026-02 started<2027", True),
        ("started>2026-03-04", False),
    ],
)
def test_a_search_holds_words_and_comparisons(query, found):
    assert search.matches(RUN, query) is found


@pytest.mark.parametrize("configured", [True, False])
def test_a_comparison_is_not_the_start_of_a_name(configured):
    runs = [
        replace(RUN, name=f"vit_seed={seed}_b", config={"seed": seed} if configured else {})
        for seed in (1, 10, 11, 1.5)
    ]
    assert [run.name for run in runs if search.matches(run, "seed=1")] == ["vit_seed=1_b"]
    assert search.hints(runs, "seed=1") == []


@pytest.mark.parametrize("query", ["acuracy>0.5", "lr=>0.1", "steps=5"])
def test_a_doubtful_comparison_gets_a_hint(query, snapshot):
    assert search.hints([RUN], query) == snapshot


def test_a_summarys_nan_comes_last_and_its_infinities_are_numbers():
    values = ["NaN", 0.5, "-Infinity", "skipped", "Infinity", 0.9]
    runs = [replace(RUN, summary={"v": value}) for value in values]
    numbers = ["-Infinity", 0.5, 0.9, "Infinity"]
    for sort, first in (("summary.v", numbers), ("-summary.v", numbers[::-1])):
        found = [run.summary["v"] for run in search.ordered(runs, sort)]
        assert found == [*first, "skipped", "NaN"]


def test_runs_without_a_value_come_last_in_either_order():
    losses = {"nan": float("nan"), "high": 10.0, "none": None, "low": 9.0}
    runs = [replace(RUN, name=name, final_loss=loss) for name, loss in losses.items()]
    assert [run.name for run in search.ordered(runs, "loss")] == ["low", "high", "nan", "none"]
    assert [run.name for run in search.ordered(runs, "-loss")] == ["high", "low", "nan", "none"]


def test_the_columns_offered_first_are_those_in_which_runs_differ():
    other = replace(RUN, config=RUN.config | {"lr": 0.1})
    assert search.varying([RUN, other]) == ["config.lr"]
