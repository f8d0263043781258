"""Works out which backward passes an update comes from.

A pass counts for the optimizers whose gradients it wrote to, until those are cleared. Frameworks
that keep gradients elsewhere show neither, so a pass is left out only on positive evidence.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..checksums import Measures, measure_any
from ..models.optimizers import parameters_of
from ..readback import then
from ..tensors import is_freed
from .gradient_stamps import Stamps, stamps_of

MOST_KEPT = 4096  # a process may run backward passes for ever and never step
MOST_WAITING = 64  # for an optimizer that steps later
_FEW_VALUES = 4096


@dataclass(eq=False)
class Pass:
    losses: list[Any]
    seeded: bool = False
    # By the id of an optimizer: the ids of the parameters whose gradients it wrote to; and whether
    # those have been cleared since, which may be `Late`.
    reached: dict[int, frozenset[int]] = field(default_factory=dict)
    cleared: dict[int, Any] = field(default_factory=dict)
    has_ended: bool = False


class Passes:
    def __init__(self) -> None:
        self.pending: list[Pass] = []  # since the last step
        self._waiting: list[Pass] = []  # from before it, for other optimizers
        self._before: dict[int, Stamps] | None = None  # of the pass in progress
        self._after: dict[int, Stamps] = {}  # of the last
        self._not_zero: dict[int, int] = {}  # a parameter whose gradient the last pass left so
        self._is_simple = False  # the last step had one pass

    def begin(self, new: Pass, optimizers: list[Any]) -> None:
        if self.pending and not self.pending[-1].has_ended:  # it raised
            self.pending.pop()
        # Most jobs have one pass and one optimizer. One gradient then shows all that can happen.
        if self._is_simple and len(optimizers) == 1 and not (self.pending or self._waiting):
            self._before = None
        else:
            self._before = {id(one): stamps_of(parameters_of(one)) for one in optimizers}
            for optimizer in optimizers if self.pending or self._waiting else ():
                self._note_clearing(optimizer, self._before[id(optimizer)])
        self.pending.append(new)
        del self.pending[:-MOST_KEPT]

    def end(self, optimizers: list[Any]) -> None:
        if not self.pending:
            return
        last, self._after, self._not_zero = self.pending[-1], {}, {}
        last.has_ended = True
        for optimizer in optimizers:
            key, held = id(optimizer), parameters_of(optimizer)
            if self._before is None:
                after = stamps_of(islice((p for p in held if p.grad is not None), 1))
                reached = frozenset(after)
            else:
                after = stamps_of(held)
                reached = frozenset(dict(after.items() - self._before.get(key, {}).items()))
                witness = next((p for p in held if id(p) in reached and _is_small(p.grad)), None)
                if witness is not None and witness.grad.any():
                    self._not_zero[key] = id(witness)
            self._after[key] = after
            if reached:
                alike = self.pending[-2].reached.get(key) if len(self.pending) > 1 else None
                last.reached[key] = alike if alike and alike == reached else reached

    def _note_clearing(self, optimizer: Any, now: Stamps) -> None:
        key, held = id(optimizer), parameters_of(optimizer)
        after, witness = self._after.get(key, {}), self._not_zero.get(key)
        touched = set(dict(after.items() - now.items()))
        # Zeroing through `.data` leaves no stamp.
        if witness in now and not next(p for p in held if id(p) == witness).grad.any():
            touched = set(after)
        if not touched:
            return
        left = [p.grad for p in held if id(p) in now and (id(p) in touched or id(p) not in after)]
        is_cleared = then(_are_zero, measure_any(left)) if left else True
        for one in (*self._waiting, *self.pending):
            was_cleared = one.cleared.get(key, False)
            if was_cleared is not True and key in one.reached and one.reached[key] <= touched:
                one.cleared[key] = then(max, is_cleared, was_cleared)

    def are_touched(self, optimizer: Any) -> bool:
        """Whether a gradient that the last pass wrote to has been written to since, or is gone."""
        after = self._after.get(id(optimizer))
        first = (p for p in parameters_of(optimizer) if id(p) in after) if after else ()
        return any(after and stamps_of([p]).get(id(p)) != after[id(p)] for p in islice(first, 1))

    def applied_by(self, optimizer: Any, is_plain: bool) -> list[tuple[Pass, Any]]:
        """Each pass that may count, and whether it was cleared, which may be `Late`."""
        key = id(optimizer)
        if len(self.pending) == 1 and not self._waiting:
            return [(self.pending[0], False)]
        own = [one for one in (*self._waiting, *self.pending) if key in one.reached]
        if not own or self._are_replaced(optimizer):
            return [(one, False) for one in self.pending]
        # A seeded pass goes on from where another stopped, whose loss is then the one.
        if not is_plain or any(one.seeded for one in own):
            own = [one for one in self._waiting if key in one.reached] + self.pending
        # The last one stays in any case: a script that clears it has still computed this loss.
        return [(one, one is not own[-1] and one.cleared.get(key, False)) for one in own]

    def _are_replaced(self, optimizer: Any) -> bool:
        """Then the script has gathered the passes' gradients by itself, and may have used all."""
        after, now = self._after.get(id(optimizer), {}), stamps_of(parameters_of(optimizer))
        return any(key in after and stamp[0] != after[key][0] for key, stamp in now.items())

    def close(self, used: Iterable[Pass], stepped: Iterable[int]) -> None:
        """A step is over. Only a pass that it did not use can count for a later one."""
        self._is_simple = len(self.pending) == 1
        taken, done = set(map(id, used)), set(stepped)
        self._waiting = [
            one
            for one in (*self._waiting, *self.pending)
            if id(one) not in taken
            and done.isdisjoint(one.reached)
            and any(one.cleared.get(key) is not True for key in one.reached)
        ][-MOST_WAITING:]
        self.pending = []


def _is_small(gradient: Any) -> bool:
    """Whether it can be read at once and at no cost."""
    if type(gradient) is not sys.modules["torch"].Tensor or not gradient.is_cpu:
        return False
    is_dense = gradient.layout is sys.modules["torch"].strided and not gradient.is_nested
    return bool(is_dense and 0 < gradient.numel() <= _FEW_VALUES and not is_freed(gradient))


def _are_zero(measures: Measures) -> bool:
    return not any(measures.norms)
