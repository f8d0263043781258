"""Plays events to the detectors on a clock that the test moves."""

from tracker.logs.decoder import decode
from tracker.monitor.analysis import Analysis
from tracker.runners.probe.log import line_of


def call(op, seq=1, group="0", step=4, site="train.py:10", **more):
    return {"op": op, "group": group, "seq": seq, "step": step, "site": site, **more}


class Scene:
    """Ranks that have finished three steps. `skews` gives each a host whose clock is off."""

    def __init__(self, size, joined=None, groups=(), skews=None, steps=3, **settings):
        self.analysis, self.now = Analysis("scene"), 1000.0
        self._skews, self._pauses, self._steps, self._progress = skews or {}, {}, {}, {}
        self.start("supervisor", "supervisor", pid=1)
        self.tell("supervisor", "run", settings=settings)
        self.ranks = list(range(size) if joined is None else joined)
        for rank in self.ranks:
            self.start(rank, "rank", pid=100 + rank, rank=rank, world_size=size, attempt=0)
            for name, members in {"0": list(range(size)), **dict(groups)}.items():
                if rank in members:
                    self.tell(rank, "group", name=name, ranks=members)
        for _ in range(steps):
            self.step()

    def start(self, who, role, **identity):
        host = f"node-{who}.invalid" if who in self._skews else "node.invalid"
        self.tell(who, "process", role=role, host=host, **identity)

    def tell(self, who, kind, /, **fields):
        event = {"type": kind, "time": self.now + self._skews.get(who, 0), **fields}
        self.analysis.see(f"log-{who}", [decode(line_of(event).rstrip())], self.now)

    def step(self, ranks=None, each=None, **fields):
        for rank in self.ranks if ranks is None else ranks:
            self._steps[rank] = self._steps.get(rank, 0) + 1
            self._progress[rank] = self._progress.get(rank, 0) + 1
            self._pauses.pop(rank, None)
            self.tell(rank, "step", step=self._steps[rank], **fields | (each or {}).get(rank, {}))

    def pause(self, rank, line="time.sleep(1)", works=False, cpu=0.0, beat=None, **stall):
        """From now on the rank's heartbeats say that it stands at this line."""
        frame = {"file": "train.py", "line": 20, "function": "main", "own": True, "code": line}
        place = {"step": self._steps.get(rank, 0) + 1, "progress": self._progress.get(rank, 0)}
        more = {"cpu": cpu, "site": "train.py:20", **(beat or {})}
        self._pauses[rank] = (self.now, works, place | more)
        self.tell(rank, "stall", **place, stack=[frame], **stall)

    def wait(self, rank, pending, **stall):
        reached = {} if "peer" in pending else {pending["group"]: pending["seq"]}
        self.pause(rank, pending=[pending], **{"blocked": True, "reached": reached} | stall)

    def silence(self, rank):
        self._pauses.pop(rank, None)

    def reap(self, rank, code=None):
        self.silence(rank)
        self.tell("supervisor", "reaped", pid=100 + rank, **{} if code is None else {"code": code})

    def after(self, seconds, kind="hang"):
        """The findings of a kind once this much time has passed."""
        for _ in range(seconds // 2):
            self.now += 2
            for rank, (since, works, fields) in self._pauses.items():
                idle = self.now - since
                self.tell(rank, "heartbeat", idle=idle, still=0 if works else idle, **fields)
            self.analysis.assess(self.now)
        return self.found(kind)

    def found(self, kind):
        return [one for one in self.analysis.assess(self.now).findings if one.kind == kind]
