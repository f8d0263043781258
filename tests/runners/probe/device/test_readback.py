from tracker.runners.probe.device import readback
from tracker.runners.probe.device.readback import Late, Outbox
from tracker.runners.probe.events import GapEvent, StepEvent


class Pending(Late):
    def __init__(self, value):
        super().__init__(lambda: value, ())
        self.has_arrived = False

    def ready(self):
        return self.has_arrived


def filled(*values):
    written = []
    outbox = Outbox(written.append)
    for step, value in enumerate(values, 1):
        outbox.put(StepEvent(step=step, loss=value))
    return outbox, written


def test_events_are_written_in_order_as_their_values_arrive():
    first, second = Pending(0.5), Pending(0.25)
    outbox, written = filled(first, second, 0.125)
    second.has_arrived = True
    outbox.send()
    assert written == []
    first.has_arrived = True
    outbox.send()
    assert [event.loss for event in written] == [0.5, 0.25, 0.125]


def test_a_value_that_never_arrives_is_given_up_and_the_host_does_not_wait(monkeypatch):
    monkeypatch.setattr(readback, "MAX_WAITING", 2)
    outbox, written = filled(Pending(1.0), 2.0, 3.0)
    outbox.send()
    assert written == [
        GapEvent(events=1),
        StepEvent(step=2, loss=2.0),
        StepEvent(step=3, loss=3.0),
    ]


def test_a_value_that_cannot_be_read_costs_its_own_field_alone(capfd):
    written = []
    outbox = Outbox(written.append)
    for step in 1, 2:
        outbox.put(StepEvent(step=step, loss=Late(float, ["x"]), lr=Late(float, ["0.5"])))
    outbox.put(StepEvent(step=Late(int, ["x"])))
    outbox.put(StepEvent(step=4))
    outbox.send()

    steps = [event.as_dict() for event in written if isinstance(event, StepEvent)]
    assert steps == [{"step": 1, "lr": 0.5}, {"step": 2, "lr": 0.5}, {"step": 4}]
    assert [event.message[:6] for event in written if event.TYPE == "warning"] == [
        "`loss`",
        "`step`",
    ]
    assert capfd.readouterr().err.count("`loss` of some `step` events could not be read") == 1
