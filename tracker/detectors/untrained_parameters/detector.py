"""A trainable parameter is meant to get gradients, if the model runs it or someone added it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import Parameter, describe_parameters, parameter_names
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.tensors import NEVER
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.detectors.untrained_parameters.streaks import Streaks
from tracker.runners.probe.events import Event, LoadedEvent, UnreachedEvent, UnreachedModule

UNTRAINED_PARAMETERS = FindingKind(
    "untrained_parameters",
    meaning="Trainable parameters get no gradient, or only zeros, while others learn.",
    remedy="Find what cuts them off from the loss, or freeze them if they are spare.",
    needs_all="steps",
)
MIN_STEPS = 20
# While the job runs. A loss term may begin late, but an adapter has nothing to wait for.
LIVE_STEPS, LIVE_ADAPTER_STEPS = 1000, 100
GAP_FACTOR = 5  # over the longest pause from which the parameter has come back
MAX_GAPS = 3

# Customary names of parts that run, and are not meant to learn in every job.
_FOLLOWS = re.compile(r"teacher|target|momentum|(^|[._])(ema|ref|reference|old)([._]|$)", re.I)
_ROUTED = re.compile(r"expert|heads\.|vision|visual|audio|multi_?modal|mm_projector")

# By reason: what is wrong, and the advice.
_REASONS = {
    "checkpoint": (
        "They run under reentrant checkpointing, which builds no graph unless an input needs a "
        "gradient.",
        "Pass use_reentrant=False, or make the input require a gradient, as transformers' "
        "enable_input_require_grads does.",
    ),
    "no_grad": (
        "Their forward pass runs with gradients turned off.",
        "Take it out of the no_grad or inference_mode block.",
    ),
    "bypassed": (
        "They are adapters, and the layer around them runs without calling them.",
        "Check that the adapter is enabled and not merged, and that the layer is called: "
        "nn.MultiheadAttention only reads the weight of its out_proj.",
    ),
    "cut": (
        "Their forward pass runs, but the loss does not depend on it.",
        "Look for a detach, argmax, item() or torch.tensor() between them and the loss, or for a "
        "term that the loss leaves out.",
    ),
    "ignored": (
        "Their forward pass runs, but nothing that has a gradient is computed from its output.",
        "If that is not a spare head, add its term to the loss, or look for an argmax behind it.",
    ),
    "zeros": (
        "Their forward pass runs, but its effect on the loss is multiplied by zero.",
        "Look for two layers in a row that both start at zero, a ReLU whose inputs are all "
        "negative, or a loss term whose weight is zero.",
    ),
    "compiled": (
        "Whether their forward pass runs cannot be seen, since the job uses torch.compile.",
        "Run 30 steps with TORCHDYNAMO_DISABLE=1 to learn the cause.",
    ),
}
_IF_MEANT = "If they are not meant to learn, set requires_grad to False."


@dataclass(frozen=True)
class _Suspect:
    parameter: Parameter
    module: UnreachedModule
    since: int
    steps: int
    is_zero: bool
    has_learned: bool
    has_paused: bool

    @property
    def reason(self) -> str:
        ran = self.module.ran
        if ran == "grad":
            return "zeros" if self.is_zero else "ignored" if self.module.ignored else "cut"
        return ran or "compiled"


class UntrainedParameters(TopologyDetector):
    KINDS = (UNTRAINED_PARAMETERS,)
    EVENTS = (UnreachedEvent, LoadedEvent)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._streaks = Streaks()
        # By model and name: the latest word on how it ran, with what orders the ranks' words.
        self._seen: dict[tuple[str, str], tuple[tuple[int, int], UnreachedModule]] = {}
        self._has_loaded = False

    def see_event(self, process: Process, event: Event) -> None:
        if not isinstance(event, UnreachedEvent):
            self._has_loaded = True
            return
        order = event.step, -(process.rank or 0)
        for module in event.modules:
            for name in module.parameters:
                key = module.model, name
                if key not in self._seen or self._seen[key][0] < order:
                    self._seen[key] = order, module

    def see_step(self, step: AlignedStep) -> None:
        if step.number == 1:
            self._has_loaded |= any(own.event.restored for own in step.ranks.values())
        if step.number:
            self._streaks.see(step)

    def findings(self, now: float) -> Iterator[Finding]:
        suspects = list(self._suspects())
        # The layer after a dead one has a weight without gradient, and a bias with one.
        dead_at = {one.since for one in suspects if one.module.partial and one.is_zero}
        groups: dict[tuple[str, bool], list[_Suspect]] = defaultdict(list)
        for one in suspects:
            groups[one.reason, self._is_fault(one, dead_at)].append(one)
        if dead := groups.get(("zeros", True)):
            doubtful = groups.pop(("zeros", False), [])
            for one in doubtful:
                is_next = one.module.partial and any(one.since == other.since for other in dead)
                groups["zeros", is_next].append(one)
        for (reason, is_fault), members in groups.items():
            yield self._finding(reason, is_fault, members)

    def _suspects(self) -> Iterator[_Suspect]:
        streaks, tables = self._streaks, self.topology.tensors.tables
        for key in sorted(self._seen.keys() & streaks.numbers.keys(), key=self._place):
            (step, rank), module = self._seen[key]
            since, steps, _, is_zero, began, gaps, longest = streaks.values[
                streaks.numbers[key]
            ].item()
            needed = MIN_STEPS if self.attempt.over else LIVE_ADAPTER_STEPS
            if module.ran == "never" or step < since or steps < max(needed, GAP_FACTOR * longest):
                continue
            table = tables.get(-rank)
            if table is None or key not in table.positions:
                continue
            parameter = table.parameters[table.positions[key]]
            # Some biases have no effect, as that of an attention's keys.
            if module.partial and is_zero and len(parameter.shape) < 2:
                continue
            if not is_silenced(self.attempt.run, UNTRAINED_PARAMETERS.name, parameter.name):
                yield _Suspect(parameter, module, since, steps, is_zero, began > 0, gaps > MAX_GAPS)

    def _place(self, key: tuple[str, str]) -> tuple[int, int]:
        """The model's own order."""
        rank = -self._seen[key][0][1]
        table = self.topology.tensors.tables.get(rank)
        return rank, table.positions.get(key, 0) if table else 0

    def _is_fault(self, one: _Suspect, dead_at: set[int]) -> bool:
        """Whether a choice is unlikely. A spare head may run, and a teacher may be trainable."""
        module, reason = one.module, one.reason
        name = f"{module.model}.{one.parameter.name}".lower()
        if reason == "checkpoint":
            return True
        if reason not in ("cut", "ignored", "no_grad") and _ROUTED.search(name):
            return False
        if _FOLLOWS.search(name) or (one.has_learned and self._others_began(one.since)):
            return False
        if module.adapter:
            return True
        if reason == "compiled" or module.partial or not module.training:
            return False
        if not self.attempt.over and one.steps < LIVE_STEPS:
            return False
        if reason == "zeros" and one.has_learned:  # a term may be met, or its weight run down
            return one.since in dead_at
        if one.has_paused or self._is_a_copy(module):
            return False
        if reason == "ignored":
            return one.has_learned or self._has_own_group(one)
        if reason == "no_grad":  # it is a way to freeze, but nobody freezes random weights
            return not self._has_loaded or self._has_own_group(one)
        return not module.library

    def _has_own_group(self, one: _Suspect) -> bool:
        """Then someone has chosen a learning rate for this very module."""
        parameter, names = one.parameter, set(one.module.parameters)
        table = self.topology.tensors.tables[-self._seen[parameter.model, parameter.name][0][1]]
        return all(
            other.name in names
            for other in table.parameters
            if (other.optimizer, other.group) == (parameter.optimizer, parameter.group)
        )

    def _others_began(self, step: int) -> bool:
        """Then the job has gone on to another task or stage."""
        began = self._streaks.values["began"]
        return bool(((began > MAX_GAPS) & (abs(began - step) <= MAX_GAPS)).any())

    def _is_a_copy(self, module: UnreachedModule) -> bool:
        """Whether it began with the values of another module, as a teacher or a target does."""
        tensors, history = self.topology.tensors, self.topology.history
        for rank, table in tensors.tables.items():
            own = [table.positions.get((module.model, name)) for name in module.parameters]
            if None not in own:
                span = tensors.span(rank)
                first, is_telling = history.first[span], ~history.constant[span]
                is_telling &= history.first_step[span] != NEVER
                return any(is_telling[at] and (first == first[at]).sum() > 1 for at in own)
        return False

    def _finding(self, reason: str, is_fault: bool, members: list[_Suspect]) -> Finding:
        why, advice = _REASONS[reason]
        tables, first = self.topology.tensors.tables, min(members, key=lambda one: one.since)
        parameters = [one.parameter for one in members]
        keys = {(parameter.model, parameter.name) for parameter in parameters}
        verb = "has" if len(keys) == 1 else "have"
        what = "only zero gradients" if all(one.is_zero for one in members) else "no gradient"
        return Finding(
            kind=UNTRAINED_PARAMETERS.name,
            severity=Severity.WARNING if is_fault else Severity.INFO,
            summary=f"{describe_parameters(parameters, tables.values())} {verb} had {what} since "
            f"step {phrases.step(first.since)}, while others learn. {why}",
            advice=f"{advice} {_IF_MEANT}",
            step=first.since,
            ranks=tuple(
                r for r, own in tables.items() if not own.positions.keys().isdisjoint(keys)
            ),
            parameters=parameter_names(parameters),
            evidence={"reason": reason},
            key=reason if is_fault else f"{reason}, perhaps meant",
        )
