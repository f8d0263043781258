"""What a drift's finding says of its size and its spread."""

import math
from array import array

import pytest

from tests.support.writing import NAMES, WrittenRun, digests_at
from tracker.monitor import Monitor
from tracker.runners.probe import events
from tracker.runners.probe.log import pack


def step(run, **norms):
    """Rank 2 differs in the parameters that are given a norm, by their last name."""
    own = {"weight": 1, "bias": 2}
    digests, values = digests_at(run.steps + 1, len(NAMES)), array("f", [1] * len(NAMES))
    equal = {"norms": pack(values)}
    for name, norm in norms.items():
        digests[own[name]] ^= 1
        values[own[name]] = norm
    other = {"digest": "other", "digests": pack(digests), "norms": pack(values)} if norms else equal
    return run.step(each={0: equal, 1: equal, 2: other})


def test_a_drift_gives_its_size_now_and_every_parameter_that_it_has_reached(data, snapshot):
    run = step(step(WrittenRun(data, ranks=3)), bias=0.99)
    monitor = Monitor(run.folder)
    assert monitor.poll().findings[0].evidence["norm_difference"] == pytest.approx(0.01, rel=1e-4)
    step(step(run, bias=0.9), bias=0.8, weight=0.7)
    run.ranks[0].write(events.StepEvent(**run.checksums(5)))
    (found,) = Monitor(run.end().folder).poll().findings
    assert (found.step, found.parameters) == (2, ("head.bias", "head.weight"))
    assert found.evidence["norm_difference"] == pytest.approx(0.3)
    assert found.evidence["first_norm_difference"] == pytest.approx(0.01, rel=1e-4)
    assert found.evidence["furthest_parameter"] == "head.weight"
    assert (found.summary, found.evidence["details"], found.advice) == snapshot
    assert monitor.poll().findings == (found,)


def test_a_drift_that_has_resolved_keeps_its_last_size(data):
    run = step(step(step(WrittenRun(data, ranks=3), bias=0.99), bias=0.5))
    (found,) = Monitor(step(run).end().folder).poll().findings
    assert (found.resolved, found.evidence["norm_difference"]) == (True, 0.5)
    assert [(one["first_step"], one["last_step"]) for one in found.evidence["differing"]] == [
        (1, 2)
    ]


def test_a_drift_into_nan_has_no_size(data, snapshot):
    run = step(step(WrittenRun(data, ranks=3), bias=0.99), bias=math.nan)
    (found,) = Monitor(run.end().folder).poll().findings
    assert found.evidence["norm_difference"] is None
    assert found.evidence["furthest_parameter"] == "head.bias"
    assert found.evidence["details"] == snapshot


def test_a_drift_that_comes_and_goes_keeps_a_bounded_account(data):
    run = WrittenRun(data, ranks=3)
    for _ in range(200):
        run.step(drifted=[2]).step()
    (found,) = Monitor(run.end().folder).poll().findings
    differing = found.evidence["differing"]
    assert (len(differing), differing[0]["first_step"], differing[-1]["last_step"]) == (64, 1, 399)


def test_a_rate_or_a_loss_that_is_nan_on_every_rank_is_no_disagreement_and_no_shared_batch(data):
    run = WrittenRun(data)
    for log in run.ranks:
        log.write(events.SettingsEvent(optimizer=0, kind="SGD", groups=[{}]))
    run.step(4, lr=math.nan, loss=math.nan).end()
    assert Monitor(run.folder).poll().findings == ()
