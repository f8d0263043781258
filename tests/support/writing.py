"""Writes small runs with the probe's own log."""

import hashlib
from array import array

from tracker.runners.probe.events import (
    BaselineEvent,
    EndedEvent,
    ExitEvent,
    ParameterRow,
    ParametersEvent,
    ProcessEvent,
    RunEvent,
    StepEvent,
)
from tracker.runners.probe.log import Log, pack

NAMES = ("embed.weight", "head.weight", "head.bias")


def digests_at(step, width, drifted=False):
    """Random-looking digests. A drifted rank differs in its second parameter."""
    values = array("Q", hashlib.shake_128(b"%d" % step).digest(8 * width))
    values[1] ^= drifted
    return values


class WrittenRun:
    def __init__(self, data, name="run", ranks=2, names=NAMES, run_id=None, **description):
        self.folder = data.new_run(run_id)
        self.id = self.folder.id
        self.names = names
        self.attempt = -1
        self.supervisor = Log(self.folder.path, ProcessEvent(role="supervisor"))
        self.supervisor.write(RunEvent(name=name, **description))
        self.start(ranks)

    def start(self, ranks, resumed_at=0):
        """The next attempt, with the weights of this step."""
        self.attempt, self.steps, self._resumed_at = self.attempt + 1, 0, resumed_at
        writers = [
            ProcessEvent(
                role="rank",
                attempt=self.attempt,
                rank=rank,
                world_size=ranks,
                pid=5_000_000 + self.attempt * ranks + rank,
            )
            for rank in range(ranks)
        ]
        self.ranks = [Log(self.folder.path, writer) for writer in writers]
        rows = [
            ParameterRow(
                model="Net", name=name, shape=[4], dtype="float32", optimizer=0, group=0, ddp=0
            )
            for name in self.names
        ]
        for log in self.ranks:
            log.write(ParametersEvent(rows=rows, groups=[list(range(ranks))], device="cpu"))
            log.write(BaselineEvent(**self.checksums(0)))
        return self

    def checksums(self, step, drifted=False):
        """Fields for a `StepEvent`."""
        digests = digests_at(self._resumed_at + step, len(self.names), drifted)
        return {
            "step": step,
            "digest": hashlib.sha256(digests).hexdigest()[:16],
            "digests": pack(digests),
            "norms": pack(array("f", [step + 0.5] * len(self.names))),
        }

    def step(self, count=1, drifted=(), each=None, **fields):
        """`each` gives a rank fields of its own."""
        for _ in range(count):
            self.steps += 1
            shared = {"loss": 1 / self.steps, "lr": 0.1, "seconds": 0.5, "sample_count": 8} | fields
            sums = [self.checksums(self.steps, drift) for drift in (False, True)]
            for rank, log in enumerate(self.ranks):
                own = {"batch": f"{rank:04x}{self.steps:04x}"} | shared | (each or {}).get(rank, {})
                log.write(StepEvent(**sums[rank in drifted] | own))
        return self

    def end(self, code=0):
        for log in self.ranks:
            log.write(ExitEvent(code=code))
            log.close()
        self.supervisor.write(EndedEvent(code=code))
        self.supervisor.close()
        return self
