"""Plays events to the detectors on a clock that the test moves."""

from dataclasses import replace

from tracker.logs.decoder import decode
from tracker.monitor.run_analysis import RunAnalysis
from tracker.runners.probe.events import (
    Collective,
    Frame,
    GroupEvent,
    HeartbeatEvent,
    ParametersEvent,
    ProcessEvent,
    ReapedEvent,
    RunEvent,
    RunSettings,
    StallEvent,
    StepEvent,
)
from tracker.runners.probe.log import encode


def call(op, seq=1, group="0", step=4, site="train.py:10", **more):
    return Collective(op=op, group=group, seq=seq, step=step, site=site, **more)


def message(finding):
    """All of its words, for a snapshot."""
    return "\n".join([finding.summary, *finding.evidence.get("details", ()), finding.advice])


def causes(finding):
    """Why the ranks that a hang names do not arrive."""
    return [reason["cause"] for reason in finding.evidence["reasons"]]


class Scene:
    """Ranks that have finished three steps. `skews` gives each a host whose clock is off."""

    def __init__(self, size, joined=None, groups=(), skews=None, steps=3, **settings):
        self.analysis, self.now = RunAnalysis("scene"), 1000.0
        self._skews, self._pauses, self._steps, self._progress = skews or {}, {}, {}, {}
        self.start("supervisor", "supervisor", pid=1)
        self.tell("supervisor", RunEvent(settings=RunSettings(**settings)))
        self.ranks = list(range(size) if joined is None else joined)
        for rank in self.ranks:
            self.start(rank, "rank", pid=100 + rank, rank=rank, world_size=size, attempt=0)
            for name, members in {"0": list(range(size)), **dict(groups)}.items():
                if rank in members:
                    self.tell(rank, GroupEvent(name=name, ranks=members))
        for _ in range(steps):
            self.step()

    def start(self, who, role, **identity):
        host = f"node-{who}.invalid" if who in self._skews else "node.invalid"
        self.tell(who, ProcessEvent(role=role, host=host, **identity))

    def tell(self, who, event):
        line = encode(replace(event, time=self.now + self._skews.get(who, 0)))
        self.analysis.see(f"log-{who}", [decode(line.rstrip())], self.now)

    def step(self, ranks=None, each=None, **fields):
        for rank in self.ranks if ranks is None else ranks:
            self._steps[rank] = self._steps.get(rank, 0) + 1
            self._progress[rank] = self._progress.get(rank, 0) + 1
            self._pauses.pop(rank, None)
            self.tell(
                rank, StepEvent(step=self._steps[rank], **fields | (each or {}).get(rank, {}))
            )

    def pause(self, rank, line="time.sleep(1)", works=False, cpu=0.0, beat=None, **stall):
        """From now on the rank's heartbeats say that it is at this line."""
        frame = Frame(file="train.py", line=20, function="main", own=True, code=line)
        place = {"step": self._steps.get(rank, 0) + 1, "progress": self._progress.get(rank, 0)}
        more = {"cpu": cpu, "site": "train.py:20", **(beat or {})}
        self._pauses[rank] = (self.now, works, place | more)
        self.tell(rank, StallEvent(**place | {"stack": [frame]} | stall))

    def wait(self, rank, pending, **stall):
        reached = {pending.group: pending.seq} if pending.peer is None else {}
        self.pause(rank, pending=[pending], **{"blocked": True, "reached": reached} | stall)

    def silence(self, rank):
        self._pauses.pop(rank, None)

    def reap(self, rank, code=None):
        self.silence(rank)
        self.tell("supervisor", ReapedEvent(pid=100 + rank, code=code))

    def after(self, seconds, kind="hang"):
        """The findings of a kind once this much time has passed."""
        for _ in range(seconds // 2):
            self.now += 2
            for rank, (since, works, fields) in self._pauses.items():
                idle = self.now - since
                self.tell(rank, HeartbeatEvent(idle=idle, still=0 if works else idle, **fields))
            self.analysis.assess(self.now)
        return self.found(kind)

    def found(self, kind):
        return [one for one in self.analysis.assess(self.now).findings if one.kind == kind]


def on_gpus(size, **options):
    scene = Scene(size, **options)
    for rank in range(size):
        scene.tell(rank, ParametersEvent(rows=[], device=f"cuda:{rank}"))
    return scene


def wait_on_gpu(scene, rank, pending=None, **stall):
    pending = pending or call("all_reduce", backend="nccl", started=True)
    scene.pause(rank, cpu=1.0, gpu="waiting", pending=[pending], reached={"0": 1}, **stall)
