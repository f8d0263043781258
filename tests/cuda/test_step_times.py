import statistics

from tracker.runners.probe.events import StepEvent


def test_one_gpus_phases_are_its_own_time_and_not_the_hosts(gpu):
    steps = gpu.tracked("alone.py fork").logs.events(StepEvent)
    forward = [timed[2] / 1e6 for step in steps for timed in step.device_phases]
    assert forward and statistics.median(forward) >= 0.05
    assert not any(step.phases or step.device_spent for step in steps)
