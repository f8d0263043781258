from tracker.runners.probe import events


def test_a_resume_is_recorded_without_a_wait_for_the_device(gpu):
    outcome = gpu.tracked("resume.py")

    (resumed,) = outcome.logs.events(events.ResumedEvent)
    assert {one.key for one in resumed.state.tensors} == {"", "exp_avg", "exp_avg_sq", "step"}
    assert [event.step for event in outcome.logs.events(events.RewrittenEvent)] == [5]
    assert outcome.logs.events(events.InstrumentFailedEvent) == []
    assert not {"inexact_resume", "stale_checkpoint"} & {alarm.kind for alarm in outcome.alarms}
