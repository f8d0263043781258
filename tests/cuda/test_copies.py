from tracker.runners.probe import events


def test_a_copy_is_read_with_no_wait_and_in_few_steps(gpu):
    variables = {"TRACKER_KERNEL": "triton", "STANDIN_LAG_MS": "1"}
    gpu.plain("target_network.py", **variables)
    own = gpu.take_counts()
    outcome = gpu.tracked("target_network.py", **variables)
    assert gpu.take_counts()["syncs"] == own["syncs"]
    readings = outcome.logs.events(events.CopyReadEvent)
    assert [one.uses for one in readings] == [*range(1, 66), 73]
    assert readings[0].digests and [one.step for one in readings[-1].refreshes] == [*range(66, 74)]
