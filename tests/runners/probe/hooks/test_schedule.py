from tracker.runners.probe.core import Instrument, Probe


class Counting(Instrument):
    name = "counting"

    def attach(self):
        self.seen = []

    def before_backward(self):
        self.seen.append(self.probe.completed + 1)

    def after_backward(self):
        self.seen.append("after")


def started(folder):
    probe = Probe(str(folder), [Counting])
    probe.tell("attach")
    return probe, probe.instrument(Counting)


def train(probe, steps):
    for _ in range(steps):
        probe.tell("before_backward", backend="torch")
        probe.complete(probe.completed + 1)


def test_a_hook_sleeps_alone_until_its_step(tmp_path):
    probe, counting = started(tmp_path)
    train(probe, 1)
    probe.sleep(counting.before_backward, until=5)
    probe.tell("after_backward", backend="torch")
    train(probe, 5)
    assert counting.seen == [1, "after", 5, 6]


def test_a_hook_wakes_when_asked_and_in_a_new_run(tmp_path):
    probe, counting = started(tmp_path)
    for wake in lambda: probe.wake(counting.before_backward), lambda: probe.move_to(None):
        probe.sleep(counting.before_backward)
        train(probe, 2)
        wake()
        train(probe, 1)
    assert counting.seen == [3, 1]


def test_a_wrapped_function_runs_while_its_hook_sleeps(tmp_path):
    class Job:
        def work(self):
            return 7

    probe, counting = started(tmp_path)
    probe.wrap(counting, Job, "work", before=(hook := lambda _: counting.seen.append("work")))
    probe.sleep(hook, until=2)
    assert Job().work() == 7 and counting.seen == []
    probe.complete(1)
    assert Job().work() == 7 and counting.seen == ["work"]
