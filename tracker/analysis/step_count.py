"""Counts one log's updates as its script does, and names the model that each one trained."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.runners.probe.events import StepEvent

_MAX_OPTIMIZERS = 16

# By optimizer: its models, and what tells its part from the rest. Plain JSON, like `StepCount`.
Holdings = dict[str, list[str]]


@dataclass
class StepCount:
    """The job's steps since the attempt began. Models that take turns, as in a GAN, share a step.

    Its fields are plain JSON values, since the store keeps them between syncs.
    """

    updates: int = 0  # the log's last `step`
    steps: int = 0
    start: int | None = None  # the job's count before the first update, where the log has it
    takes_turns: bool = False
    ahead: int | None = None  # the last `job_step` less its `step`
    stepped: list[int] = field(default_factory=list)  # the optimizer of each update in this step
    per_step: int = 1  # updates in the step before
    # Updates in a row in each optimizer's latest turn. The last entry is the turn under way.
    turns: dict[str, int] = field(default_factory=dict)
    is_tentative: bool = False  # a new optimizer began this step: a next stage, or a late partner

    def see(self, event: StepEvent) -> None:
        number, optimizer = event.step, event.optimizers[0] if event.optimizers else 0
        ahead = self.ahead if event.job_step is None else event.job_step - number
        if self.start is None:
            self.start = self.ahead = ahead
        is_next = number == self.updates + 1 and ahead == self.ahead
        if is_next and len(self.turns) == 1 and self.stepped == [optimizer]:  # most jobs, cheaply
            self.updates, self.steps, self.per_step = number, self.steps + 1, 1
            self.turns[str(optimizer)] += 1
            return
        if ahead != self.ahead:  # the job has set its count anew
            self.takes_turns |= self._shares_the_step(optimizer)
            self._begin(number + (ahead or 0) - (self.start or 0), optimizer)
        elif not is_next:
            self._begin(self.at(number), optimizer)
        elif self._shares_the_step(optimizer):
            is_known = str(optimizer) in self.turns
            # A late partner has taken its first turn early; its next belongs to this step too.
            self.stepped = [*([] if self.is_tentative and is_known else self.stepped), optimizer]
            self.takes_turns |= is_known
            self.is_tentative &= not is_known
        else:
            self._begin(self.steps + 1, optimizer)
        self.updates, self.ahead = number, ahead
        self._count_turn(str(optimizer))

    def at(self, update: int) -> int:
        """The step of an update near the last one, if the pattern holds."""
        if update <= 0:
            return 0
        taken = len(self.stepped) or self.per_step
        return self.steps + (taken - 1 + update - self.updates) // max(self.per_step, taken)

    def _shares_the_step(self, optimizer: int) -> bool:
        if not self.stepped or optimizer in self.stepped:
            return False
        own = self.turns.get(str(optimizer))
        if own is None:
            return self.steps == 1 or self.is_tentative
        # Where each has a long turn, they are stages, and every update is a step.
        return 1 in (own, next(reversed(self.turns.values())))

    def _begin(self, step: int, optimizer: int) -> None:
        if step == self.steps:
            self.stepped = [*self.stepped[-_MAX_OPTIMIZERS:], optimizer]
            return
        self.is_tentative = bool(self.turns) and str(optimizer) not in self.turns
        self.steps, self.per_step, self.stepped = step, len(self.stepped) or 1, [optimizer]

    def _count_turn(self, optimizer: str) -> None:
        turns = self.turns
        goes_on = next(reversed(turns), None) == optimizer
        turns[optimizer] = turns.pop(optimizer, 0) * goes_on + 1
        if len(turns) > _MAX_OPTIMIZERS:
            del turns[next(iter(turns))]


def holdings(parameters: Iterable[tuple[int | None, str, str]]) -> Holdings:
    """From each parameter's optimizer, model and name."""
    held: dict[int, dict[tuple[str, str], None]] = defaultdict(dict)
    for optimizer, model, name in parameters:
        if optimizer is not None:
            held[optimizer][model, name.partition(".")[0]] = None
    found = {}
    for optimizer, children in held.items():
        models = phrases.listed(list(dict.fromkeys(model for model, _ in children)))
        others = (own for other, own in held.items() if other != optimizer)
        is_a_child = len(children) == 1 and all(children.keys().isdisjoint(own) for own in others)
        part = f".{next(iter(children))[1]}" if is_a_child else f" (optimizer {optimizer})"
        found[str(optimizer)] = [models, part]
    return found


def model_name(held: Mapping[str, Sequence[str]], optimizers: Sequence[int]) -> str | None:
    """What these optimizers train: `Net`, or `GAN.generator` where another has the rest."""
    if not optimizers or (own := held.get(str(optimizers[0]))) is None:
        return None
    models, part = own
    if len(held) == 1:
        return models
    is_whole = all(int(other) in optimizers for other, one in held.items() if one[0] == models)
    return models if is_whole else models + part
