"""A parameter that gets gradients is meant to change."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Parameter, describe_parameters, parameter_names
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.tensors import NEVER, renumbered
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.checksums.gradient_marks import REAL

FROZEN_PARAMETERS = FindingKind(
    "frozen_parameters",
    meaning="Parameters get gradients but never change, or no gradient reaches the optimizer.",
    remedy="Create the optimizer after the model is final, and check that it holds them and steps.",
    needs_all="steps",
)
UNHELD_STEPS = 3
HELD_STEPS = 10  # an update can be too small to show for a while, as in a warm-up
GRACE_STEPS = 100  # for an optimizer's first step

HOLDS_FROZEN = "Every parameter in the optimizer has requires_grad=False: {held}."
UNFREEZE = (
    "Set requires_grad=True on what the optimizer is meant to train, after any line that freezes "
    "the model."
)

# By reason: its severity, what is wrong, and the advice.
_REASONS = {
    "orphans": (
        Severity.ERROR,
        "The optimizer is updating other tensors in their place.",
        "Create the optimizer after the model has been moved, copied and given its last layers.",
    ),
    "holds_frozen": (Severity.ERROR, f"{HOLDS_FROZEN} So nothing is trained.", UNFREEZE),
    "holds_unused": (
        Severity.ERROR,
        "The optimizer holds only {held}, which no gradient reaches. So nothing is trained.",
        "Give the optimizer the parameters that the loss depends on.",
    ),
    "unheld": (
        Severity.WARNING,
        "They are in no optimizer.",
        "Give them to the optimizer. If they should be frozen, set requires_grad to False, which "
        "also saves computing their gradients.",
    ),
    "unstepped": (
        Severity.WARNING,
        "Their optimizer has never stepped.",
        "Call that optimizer's step too.",
    ),
    "lost": (
        Severity.WARNING,
        "Their optimizer steps, but its updates are lost.",
        "Look for code that writes old values back, and at whether the learning rate is so small "
        "that updates are below the weights' rounding.",
    ),
    "bystander": (
        Severity.INFO,
        "They belong to a model that no optimizer trains.",
        "Set requires_grad to False on that model, which saves computing its gradients.",
    ),
}


class FrozenParameters(TopologyDetector):
    KINDS = (FROZEN_PARAMETERS,)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        # By tensor: steps with a real gradient, the first of them, and the last digest before it.
        self._steps = np.zeros(0, np.int64)
        self._since = np.zeros(0, np.int64)
        self._before = np.zeros(0, np.uint64)
        self._moved = np.zeros(0, bool)
        self._marks = np.zeros(0, np.uint16)
        # By rank, then by optimizer and group: the updates at a learning rate above zero.
        self._updates: dict[int, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._stepped: dict[int, set[int]] = defaultdict(set)  # by rank, the optimizers that have
        self._optimizers = np.zeros(0, np.int64)  # by tensor; -1 for none
        self._judged: tuple[object, list[Finding]] = (None, [])
        self._snapshots = 0
        self._has_loaded = False

    def see_step(self, step: AlignedStep) -> None:
        snapshot = self.topology.snapshot
        if self.topology.old_numbers is not None:
            self._renumber(self.topology.old_numbers)
        for rank, own in step.ranks.items() if step.number else ():
            self._has_loaded |= own.event.restored
            for optimizer in own.optimizers:
                if optimizer not in self._stepped[rank]:
                    self._see_first_step(rank, optimizer)
        if snapshot is None:
            return
        # Until its first gradient, a parameter may be loaded or edited and still be frozen later.
        waiting = snapshot.present & (self._since == NEVER)
        # A model that has been put aside keeps its last gradients, which are no new ones.
        learning = (snapshot.marks >= REAL) & (snapshot.marks != self._marks) & ~self._moved
        learning &= ~self._not_due(step)
        self._marks = snapshot.marks
        self._moved |= snapshot.present & (snapshot.digests != self._before) & (learning | ~waiting)
        np.copyto(self._before, snapshot.digests, where=waiting & ~learning)
        stuck = learning & ~self._moved
        if not any(own.overflow for own in step.ranks.values()):
            self._since[stuck & waiting] = step.number
            self._steps += stuck
        self._snapshots += 1
        for rank, own in step.ranks.items() if step.number and stuck.any() else ():
            for optimizer in own.optimizers:
                for group, rate in enumerate(own.rates(optimizer)):
                    self._updates[rank][optimizer, group] += rate != 0 and not own.overflow

    def _see_first_step(self, rank: int, optimizer: int) -> None:
        """What gradients its parameters had before its first step were not for it to apply."""
        self._stepped[rank].add(optimizer)
        span = self.topology.tensors.span(rank)
        own = self._optimizers[span] == optimizer
        self._steps[span][own], self._since[span][own] = 0, NEVER

    def _not_due(self, step: AlignedStep) -> NDArray[np.bool_]:
        """Those whose optimizer steps at other times. A GAN's critic gets the generator's pass."""
        not_due = np.zeros(len(self._steps), bool)
        for rank, own in step.ranks.items():
            if others := self._stepped[rank].difference(own.optimizers):
                span = self.topology.tensors.span(rank)
                not_due[span] = np.isin(self._optimizers[span], list(others))
        return not_due

    def _renumber(self, old_numbers: NDArray[np.intp]) -> None:
        was_held = renumbered(self._optimizers, old_numbers, -1) >= 0
        self._optimizers = self.topology.tensors.values(
            lambda one: -1 if one.optimizer is None else one.optimizer, np.int64
        )
        # A parameter that has left its optimizer, as one that was replaced has, starts afresh.
        old_numbers = np.where(was_held & (self._optimizers < 0), -1, old_numbers)
        self._steps = renumbered(self._steps, old_numbers)
        self._since = renumbered(self._since, old_numbers, NEVER)
        self._before = renumbered(self._before, old_numbers)
        self._moved = renumbered(self._moved, old_numbers)
        self._marks = renumbered(self._marks, old_numbers)
        self._before[old_numbers < 0] = self.topology.history.last[old_numbers < 0]

    def findings(self, now: float) -> list[Finding]:
        late = self.attempt.over or self.topology.step >= GRACE_STEPS
        if self._judged[0] != (self._snapshots, late):
            self._judged = (self._snapshots, late), list(self._judge(late))
        return self._judged[1]

    def _judge(self, late: bool) -> Iterator[Finding]:
        tensors, stuck = self.topology.tensors, defaultdict(list)
        suspects = np.flatnonzero(~self._moved & (self._steps >= UNHELD_STEPS)).tolist()
        optimizers = cache(self._optimizers_of)
        for tensor in suspects:
            parameter = tensors[tensor]
            reason = optimizers(tensors.ranks[tensor]).reason(parameter, late)
            if reason and not is_silenced(self.attempt.run, FROZEN_PARAMETERS.name, parameter.name):
                stuck[reason].append(tensor)
        if "orphans" in stuck:  # what took the place of one layer may be several
            stuck["orphans"] += stuck.pop("holds_unused", []) + stuck.pop("unheld", [])
            stuck["orphans"].sort()
        for reason, members in stuck.items():
            yield self._finding(reason, members, optimizers(tensors.ranks[members[0]]))

    def _optimizers_of(self, rank: int) -> "_Optimizers":
        own = self.topology.tensors.of_rank(rank)
        held = [(tensor, p) for tensor, p in own if p.optimizer is not None]
        idle = [p for tensor, p in held if not self._moved[tensor] and not self._steps[tensor]]
        return _Optimizers(
            updates=self._updates[rank],
            # An optimizer's first step may be missing from the steps, but not from the settings.
            stepped=self._stepped[rank] | self.attempt.ranks[rank].settings.keys(),
            trained_models={parameter.model for _, parameter in held if parameter.trainable},
            idle=idle,
            all_idle=bool(idle) and len(idle) == len(held),
            all_frozen=not any(p.trainable for _, p in held),
        )

    def _finding(self, reason: str, members: list[int], optimizers: "_Optimizers") -> Finding:
        tensors, (severity, why, advice) = self.topology.tensors, _REASONS[reason]
        stuck, tables = [tensors[tensor] for tensor in members], tensors.tables.values()
        held = optimizers.idle if reason.startswith("holds") else []
        step = int(self._since[members].min())
        verb = "has" if len(parameter_names(stuck)) == 1 else "have"
        # In bfloat16, norms' weights near 1 seldom move; that is the price of the dtype.
        if reason == "lost" and all(len(p.shape) < 2 for p in stuck) and self._moved.any():
            severity = Severity.INFO
        # Fine-tuning often keeps BatchNorm as it is, and Lightning's `train_bn=False` does it so.
        is_fine_tuning = self._has_loaded or step > 1
        if reason == "unheld" and is_fine_tuning and all("BatchNorm" in p.module for p in stuck):
            severity = Severity.INFO
        if reason == "lost" and (coarse := {p.dtype for p in stuck} & {"bfloat16", "float16"}):
            advice = (
                f"Updates below the rounding of {min(coarse)} are lost: keep the weights in "
                "float32. If they are larger, look for code that writes old values back."
            )
        return Finding(
            kind=FROZEN_PARAMETERS.name,
            severity=severity,
            summary=f"{describe_parameters(stuck, tables)} {verb} had gradients since step "
            f"{phrases.step(step)}, but {verb} never changed. "
            + why.format(held=describe_parameters(held, tables)),
            advice=advice,
            step=step,
            ranks=tuple(sorted({tensors.ranks[tensor] for tensor in members})),
            parameters=parameter_names([*held, *stuck]),
            evidence={"reason": reason},
            key=reason,
        )


@dataclass(frozen=True)
class _Optimizers:
    """What one rank's optimizers hold and do, which tells why a parameter is stuck."""

    updates: Counter[tuple[int, int]]
    stepped: set[int]
    trained_models: set[str]
    idle: list[Parameter]  # held by an optimizer, with no gradient and no change
    all_idle: bool
    all_frozen: bool

    def reason(self, parameter: Parameter, late: bool) -> str | None:
        if parameter.optimizer is None:
            return self._why_unheld(parameter)
        if parameter.optimizer not in self.stepped:
            return "unstepped" if late else None
        updates = self.updates[parameter.optimizer, parameter.group or 0]
        return "lost" if updates >= HELD_STEPS else None

    def _why_unheld(self, parameter: Parameter) -> str:
        if self.all_idle and self.all_frozen:
            return "holds_frozen"
        if any(self._was_replaced_by(other, parameter) for other in self.idle if other.trainable):
            return "orphans"
        if self.all_idle:
            return "holds_unused"
        in_training = parameter.model in self.trained_models or parameter.ddp
        return "unheld" if in_training else "bystander"

    def _was_replaced_by(self, idle: Parameter, parameter: Parameter) -> bool:
        """Whether `idle` is the same layer of a copy, or what is left of a replaced layer."""
        if idle.module and idle.model != parameter.model and self.all_idle:
            return parameter.name.endswith(idle.name)
        is_loose = not idle.module or (idle.model != parameter.model and "." not in idle.name)
        is_alike = len(idle.shape) > 1 and idle.shape[1:] == parameter.shape[1:]
        return is_loose and (is_alike or idle.shape == parameter.shape)
