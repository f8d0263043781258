from tracker.analysis.findings import Finding, Kind, Severity
from tracker.monitor.root_cause import tell

AWAITED = {"op": "all_reduce", "site": "train.py:46", "waiting": [2, 3], "absent": [0, 1]}


def finding(kind, step, ranks=(0, 1), severity=Severity.ERROR, **evidence):
    return Finding(Kind(kind), severity, "It began.", "Mend it.", step, ranks, evidence=evidence)


def test_an_overflow_is_told_before_the_hang_and_names_the_skipped_collective():
    hang = finding("hang", 7, awaited=AWAITED)
    first, second = tell([hang, finding("overflow_disagreement", 7, unfinished=True)], over=False)
    assert first.summary.endswith("skipped the all_reduce at train.py:46, in which ranks 2-3 wait.")
    assert (second.kind, second.caused_by) == ("hang", first.id)


def test_an_overflow_in_a_step_that_some_ranks_have_not_finished_waits_for_its_outcome():
    assert tell([finding("overflow_disagreement", 7, unfinished=True)], over=False) == []


def test_a_fault_long_before_is_no_cause():
    told = tell([finding("replica_desync", 90), finding("stale_gradients", 2)], over=True)
    assert [(f.kind, f.caused_by) for f in told] == [
        ("stale_gradients", None),
        ("replica_desync", None),
    ]


def test_errors_come_before_earlier_warnings_and_notes():
    found = [
        finding("loss_spike", 1, severity=Severity.INFO),
        finding("duplicate_data", 1, severity=Severity.WARNING),
        finding("non_finite", 9),
    ]
    assert tell(found, over=True) == found[::-1]


def test_a_crash_causes_the_wait_for_its_rank_and_a_wait_causes_a_timeout_elsewhere():
    hang = finding("hang", 5, ranks=(1,))
    assert [f.kind for f in tell([hang, finding("crash", 5, (1,))], True)] == ["crash", "hang"]
    assert [f.kind for f in tell([hang, finding("crash", 5, (0,))], True)] == ["hang", "crash"]
