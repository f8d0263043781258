from dataclasses import replace

import pytest

from tracker.assessment import Status
from tracker.dashboard import listing
from tracker.store import RunRow

RUN = RunRow(
    id="a1",
    name="Baseline",
    project=None,
    group=None,
    status=Status.FINISHED,
    world_size=4,
    steps=100,
    started_at=None,
    ended_at=None,
    final_loss=0.5,
    layout="dp4",
    tags=["paper"],
    notes="warm restart",
    archived=False,
    config={"lr": 0.001, "model": {"name": "ViT"}},
    summary={"accuracy": 0.9},
    errors=0,
    warnings=0,
)


@pytest.mark.parametrize(
    ("search", "found"),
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
    ],
)
def test_a_search_holds_words_and_comparisons(search, found):
    assert listing.matches(RUN, search) is found


def test_runs_without_a_value_come_last_in_either_order():
    losses = {"nan": float("nan"), "high": 10.0, "none": None, "low": 9.0}
    runs = [replace(RUN, name=name, final_loss=loss) for name, loss in losses.items()]
    assert [run.name for run in listing.ordered(runs, "loss")] == ["low", "high", "nan", "none"]
    assert [run.name for run in listing.ordered(runs, "-loss")] == ["high", "low", "nan", "none"]


def test_the_columns_offered_first_are_those_in_which_runs_differ():
    other = replace(RUN, config=RUN.config | {"lr": 0.1})
    assert listing.varying([RUN, other], "config.") == ["config.lr"]
