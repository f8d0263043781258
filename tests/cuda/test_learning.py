from tracker.runners.probe import events


def test_missing_gradients_and_modes_are_read_with_no_wait(gpu):
    variables = {"TRACKER_KERNEL": "triton", "STANDIN_LAG_MS": "1"}
    gpu.plain("spare_head.py", **variables)
    own = gpu.take_counts()
    outcome = gpu.tracked("spare_head.py", **variables)
    assert gpu.take_counts()["syncs"] == own["syncs"]
    (mode,) = outcome.logs.events(events.ModeEvent)
    assert (mode.step, mode.validated) == (41, True)
    (spare,) = outcome.logs.events(events.UnreachedEvent)[0].modules
    assert (spare.name, spare.ran, spare.ignored) == ("spare", "grad", True)
