"""Generates the events of a dp × tp × pp job, healthy or with one fault."""

import hashlib
import itertools
from array import array
from dataclasses import dataclass

from tracker.runners.probe import events
from tracker.runners.probe.checksums import gradient_marks as marks
from tracker.runners.probe.checksums.definition import whole_digest
from tracker.runners.probe.log import pack

STEPS = 14


def noise(*key):
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8])


@dataclass(frozen=True)
class Fault:
    kind: str = ""
    rank: int = 0
    step: int = 0
    parameter: str = ""


@dataclass(frozen=True)
class Job:
    dp: int
    tp: int
    pp: int
    declared: bool  # by DDP; otherwise the data parallelism is hand-written
    seed: int = 0

    @property
    def places(self):
        """By rank: its stage, its replica and its shard."""
        return list(itertools.product(range(self.pp), range(self.dp), range(self.tp)))

    def names(self, rank):
        stage = self.places[rank][0]
        names = [f"block{stage}.{name}" for name in ("norm.weight", "up.weight", "up.bias")]
        ends = {0: ["embed.weight"], self.pp - 1: ["out.weight"]} if self.pp > 1 else {}
        return names + ends.get(stage, [])

    def replicas(self, rank):
        stage, _, shard = self.places[rank]
        return [r for r, (s, _, t) in enumerate(self.places) if (s, t) == (stage, shard)]

    def copies(self, rank, name):
        stage = self.places[rank][0]
        whole = [r for r, place in enumerate(self.places) if place[0] == stage]
        return whole if "norm" in name else self.replicas(rank)

    def events(self, rank, fault):
        everyone = list(range(len(self.places)))
        yield events.GroupEvent(name="0", ranks=everyone, description="default_pg")
        rows = [self._row(name) for name in self.names(rank)]
        yield events.ParametersEvent(rows=rows, groups=[self.replicas(rank)], device="cpu")
        yield events.BaselineEvent(step=0, constant=[0, 2], **self._weights(rank, 0, fault))
        yield events.SettingsEvent(optimizer=0, kind="Adam", groups=[{"eps": 1e-8}])
        for step in range(1, STEPS + 1):
            yield self._step(rank, step, fault)
        yield events.ExitEvent(code=0)

    def _row(self, name):
        shape = [8] if "norm" in name else [12] if "bias" in name else [12, 8]
        tied = (
            () if name.startswith("block") else [name, *({"embed.weight", "out.weight"} - {name})]
        )
        return events.ParameterRow(
            model="Net",
            name=name,
            shape=shape,
            dtype="float32",
            module="Linear",
            optimizer=0,
            group=0,
            ddp=0 if self.declared else None,
            tied=tied,
        )

    def _value(self, rank, name, step, fault):
        """What stands for a parameter's values: equal exactly where they would be."""
        shard = 0 if "norm" in name else self.places[rank][2]
        if step == 0 and ("norm" in name or "bias" in name):
            return (name[-4:],)
        struck = name == fault.parameter and step >= fault.step
        if fault.kind == "frozen_parameters" and name == fault.parameter and step:
            return self._value(rank, name, 0, fault)
        drifted = struck and (
            fault.kind == "tied_weight_desync"
            or (fault.kind == "replica_desync" and rank == fault.rank)
        )
        return self.seed, name if name.startswith("block") else "tie", shard, step, drifted

    def _weights(self, rank, step, fault):
        values = [self._value(rank, name, step, fault) for name in self.names(rank)]
        digests = array("Q", map(noise, values))
        norms = array("f", [1 + digest % 97 for digest in digests])
        return {"digest": whole_digest(digests), "digests": pack(digests), "norms": pack(norms)}

    def _step(self, rank, step, fault):
        (stage, replica, _), names = self.places[rank], self.names(rank)
        since = step >= fault.step
        here = rank == fault.rank
        batch = noise(0 if fault.kind == "duplicate_data" and since else replica, step)
        gradients = [noise("gradient", self._value(rank, name, step, Fault())) for name in names]
        event = events.StepEvent(
            step=step,
            lr=0.2 if fault.kind == "hyperparameter_desync" and since and here else 0.1,
            overflow=fault.kind == "overflow_disagreement" and step == fault.step and here,
            scale=1024.0,
            batch=f"{batch % 2**32:08x}",
            inputs=f"{batch % 2**31:08x}",
            gradients=pack(array("H", [marks.mark(digest, 1.0) for digest in gradients])),
            **self._weights(rank, step, fault),
        )
        if stage == self.pp - 1:
            event.loss = 2 + batch % 1000 / 1e4
        if fault.kind == "stale_gradients" and since and here:
            event.carried = [names.index(fault.parameter)]
        if fault.kind == "non_finite" and step == fault.step:
            event.own_gradient = marks.NON_FINITE if here else marks.REAL
            if fault.parameter in names:
                event.non_finite = [names.index(fault.parameter)]
        return event
