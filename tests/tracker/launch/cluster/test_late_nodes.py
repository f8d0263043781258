"""What detectors and membership make of nodes that are late or gone, on a simulated clock."""

from dataclasses import replace

from tests.support.waiting import Scene, call, causes, message
from tracker.launch.cluster.membership import QUIET_S, Heartbeat, Membership
from tracker.runners.probe.events import (
    EndedEvent,
    ExceptionEvent,
    NodeHeartbeatEvent,
    ProcessEvent,
    ReapedEvent,
    SignalEvent,
    VanishedEvent,
)

LOST = "[gloo/transport/tcp/pair.cc] Connection closed by peer"


class Nodes(Scene):
    """Two nodes with a rank each, seen from the first. The second's clock is an hour ahead."""

    def __init__(self, **settings):
        self.held = None  # the second node's events, while they are not delivered
        self.keys = {"supervisor": "a", 0: "a", "second": "b", 1: "b"}
        super().__init__(2, skews={"second": 3600, 1: 3600}, **settings)
        self.start("second", "supervisor", pid=1)

    def start(self, who, role, **identity):
        identity |= {"node": self.keys[who], "host": f"{self.keys[who]}.invalid"}
        self.tell(who, ProcessEvent(role=role, shipped=True, nodes=2, **identity))

    def tell(self, who, event):
        if self.held is not None and self.keys[who] == "b":
            self.held.append((who, replace(event, time=self.now + 3600)))
        else:
            super().tell(who, event)

    def deliver(self):
        held, self.held = self.held, None
        for who, event in held:
            self.tell(who, event)

    def passes(self, seconds, stepping=False):
        """Every finding that shows meanwhile."""
        seen = {}
        for _ in range(seconds // 2):
            self.tell("supervisor", NodeHeartbeatEvent())
            self.tell("second", NodeHeartbeatEvent())
            if stepping:
                self.step()
            self.after(2)
            seen |= {finding.id: finding for finding in self.run.findings}
        return list(seen.values())

    @property
    def run(self):
        return self.analysis.assess(self.now)

    def give_up(self):
        last = self.analysis.state.nodes["b"].supervisor.last_time
        self.tell("supervisor", VanishedEvent(node="b", after=last))


def test_logs_that_are_late_are_no_hang_and_the_coverage_says_so():
    nodes = Nodes(hang_timeout=5)
    nodes.passes(4, stepping=True)
    nodes.held = []
    assert nodes.passes(90, stepping=True) == []
    assert "Hangs, while the logs of b.invalid are late." in nodes.run.coverage.not_checked
    nodes.deliver()
    assert nodes.passes(10, stepping=True) == []
    assert not any("late" in gap for gap in nodes.run.coverage.not_checked)


def test_a_hang_behind_late_logs_is_explained_once_they_come():
    nodes = Nodes(hang_timeout=30)
    nodes.held = []
    nodes.wait(0, call("all_reduce"))
    nodes.pause(1)
    assert nodes.passes(90) == []
    nodes.deliver()
    [hang] = nodes.passes(40)
    assert (hang.kind, hang.ranks) == ("hang", (1,))


def test_ranks_that_wait_for_a_vanished_node_name_it(snapshot):
    nodes = Nodes(hang_timeout=30)
    nodes.passes(4, stepping=True)
    nodes.held = []
    nodes.wait(0, call("all_reduce", step=6))
    nodes.passes(120)
    nodes.give_up()
    [hang] = nodes.passes(4)
    assert (hang.ranks, causes(hang)) == ((1,), ["host_lost"])
    assert message(hang) == snapshot


def test_ranks_that_fail_after_a_node_has_gone_are_not_blamed(snapshot):
    nodes = Nodes()
    nodes.held = []
    nodes.tell(0, ExceptionEvent(step=4, error="RuntimeError", message=LOST))
    nodes.reap(0, code=1)
    nodes.tell("supervisor", EndedEvent(code=1))
    nodes.give_up()
    [crash] = nodes.run.findings
    assert (nodes.run.status, crash.kind, crash.ranks) == ("failed", "crash", (1,))
    assert crash.evidence["hosts"] == ["b.invalid"]
    assert message(crash) == snapshot


def test_a_crash_is_a_failure_though_the_scheduler_then_signals_the_other_node():
    nodes = Nodes()
    nodes.tell(1, ExceptionEvent(step=4, error="ValueError", message="no batch"))
    nodes.tell("second", ReapedEvent(pid=101, code=1))
    nodes.tell("second", EndedEvent(code=1))
    nodes.tell("supervisor", SignalEvent(number=15))
    nodes.reap(0, code=-15)
    nodes.tell("supervisor", EndedEvent(code=-15))
    [crash] = nodes.run.findings
    assert (nodes.run.status, crash.ranks) == ("failed", (1,))


def test_a_pre_empted_node_is_no_crash_of_those_that_lose_it():
    nodes = Nodes()
    nodes.tell("second", SignalEvent(number=15))
    nodes.tell("second", ReapedEvent(pid=101, code=-15))
    nodes.tell("second", EndedEvent(code=-15))
    nodes.tell(0, ExceptionEvent(step=4, error="RuntimeError", message=LOST))
    nodes.reap(0, code=1)
    nodes.tell("supervisor", EndedEvent(code=1))
    assert (nodes.run.status, nodes.run.findings) == ("killed", ())


def test_two_jobs_under_one_id_are_not_compared_and_the_coverage_says_so():
    nodes = Nodes()
    nodes.keys["stranger"] = "b"
    nodes.start("stranger", "rank", pid=7, rank=0, world_size=2, attempt=0)
    nodes.step(each={0: {"loss": float("nan")}})
    assert nodes.passes(4, stepping=True) == []
    assert any("gave the same rank" in gap for gap in nodes.run.coverage.not_checked)


def test_a_node_that_was_only_cut_off_is_taken_back():
    nodes = Nodes()
    nodes.held = []
    assert nodes.passes(130, stepping=True) == []
    nodes.give_up()
    assert nodes.passes(40, stepping=True) == []
    assert any("b.invalid" in gap for gap in nodes.run.coverage.not_checked)
    nodes.deliver()
    assert not any("b.invalid" in gap for gap in nodes.run.coverage.not_checked)


def test_the_next_node_leads_after_a_silence_but_not_after_an_outage():
    first, second = Heartbeat("00000a"), Heartbeat("00001a")
    membership, listed = Membership(second), {first.node: first}
    membership.update(listed, 0)
    membership.update(listed, 600)  # no round has worked in between
    assert membership.leader == first.node
    for now in range(602, 602 + int(QUIET_S), 2):
        membership.update(listed, now)
    assert membership.leader == second.node
    membership.update({first.node: replace(first, segments=1)}, 700)
    assert membership.leader == first.node
