from tracker.analysis.findings import Finding, Severity
from tracker.monitor.root_cause import in_causal_order

AWAITED = {"op": "all_reduce", "site": "train.py:46", "waiting": [2, 3], "absent": [0, 1]}


def finding(kind, step, ranks=(0, 1), severity=Severity.ERROR, **evidence):
    return Finding(kind, severity, "It began.", "Fix it.", step, ranks, evidence=evidence)


def test_an_overflow_comes_before_the_hang_and_names_the_skipped_collective(snapshot):
    hang = finding("hang", 7, awaited=AWAITED)
    first, second = in_causal_order(
        [hang, finding("overflow_disagreement", 7, unfinished=True)], is_over=False
    )
    assert first.evidence["awaited"] == AWAITED
    assert first.summary == snapshot
    assert (second.kind, second.caused_by) == ("hang", first.id)


def test_an_overflow_in_a_step_that_some_ranks_have_not_finished_waits_for_its_outcome():
    assert (
        in_causal_order([finding("overflow_disagreement", 7, unfinished=True)], is_over=False) == []
    )


def test_a_fault_long_before_is_no_cause():
    ordered = in_causal_order(
        [finding("replica_desync", 90), finding("stale_gradients", 2)], is_over=True
    )
    assert [(f.kind, f.caused_by) for f in ordered] == [
        ("stale_gradients", None),
        ("replica_desync", None),
    ]


def test_errors_come_before_earlier_warnings_and_notes():
    found = [
        finding("loss_spike", 1, severity=Severity.INFO),
        finding("duplicate_data", 1, severity=Severity.WARNING),
        finding("non_finite", 9),
    ]
    assert in_causal_order(found, is_over=True) == found[::-1]


def test_a_crash_causes_the_wait_for_its_rank_and_a_wait_causes_a_timeout_elsewhere():
    hang = finding("hang", 5, ranks=(1,))
    assert [f.kind for f in in_causal_order([hang, finding("crash", 5, (1,))], True)] == [
        "crash",
        "hang",
    ]
    assert [f.kind for f in in_causal_order([hang, finding("crash", 5, (0,))], True)] == [
        "hang",
        "crash",
    ]
