from tracker.runners.probe import events

# The stand-in's kernels compute nothing, and fail the self-test.
VARIABLES = {"TRACKER_KERNEL": "triton", "STANDIN_LAG_MS": "1"}


def test_buffers_and_optimizer_state_add_three_launches_at_most_and_no_wait(gpu):
    gpu.tracked("replica_state.py", 2, TRACKER_OFF="buffers,optimizer_state", **VARIABLES)
    without = gpu.take_counts()
    outcome = gpu.tracked("replica_state.py", 2, **VARIABLES)
    more = {name: count - without[name] for name, count in gpu.take_counts().items()}
    print(more)
    assert 0 < more["launches"] <= 3 and more["syncs"] == 0
    steps = [step for step in outcome.logs.events(events.StepEvent) if step.step > 34]
    assert all(step.buffer_digests and step.state_sample is not None for step in steps)
    assert {step.step for step in steps if step.state_digests} == {36, 40, 44}
