"""Works out which backward passes an update comes from.

A pass counts for the optimizers whose gradients it wrote to, until those are cleared. Frameworks
that keep gradients elsewhere show neither, so a pass is left out only on positive evidence.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...checksums.dispatch import measure_any
from ...device.readback import then
from ...device.tensors import GradientVersions, gradient_version, gradient_versions, is_freed
from ...models.optimizers import parameters_of

MAX_KEPT = 4096  # a process may run backward passes for ever and never step
MAX_WAITING = 64  # for an optimizer that steps later
_FEW_VALUES = 4096
_NO_SENTINEL = 0, 0, 0


@dataclass(eq=False)
class Pass:
    losses: list[Any]
    seeded: bool = False
    # By the id of an optimizer: the ids of the parameters whose gradients it wrote to; and whether
    # those have been cleared since, which may be `Late`.
    reached: dict[int, frozenset[int]] = field(default_factory=dict)
    cleared: dict[int, Any] = field(default_factory=dict)
    has_ended: bool = False
    is_guess: bool = False  # it missed a sentinel, and is taken to have reached other gradients


# The passes that may count for an update, and whether each was cleared, which may be `Late`.
Applied = tuple[list[Pass], list[Any]]


def all_kept(passes: list[Pass]) -> Applied:
    return passes[:], [False] * len(passes)


class Passes:
    def __init__(self) -> None:
        self.pending: list[Pass] = []  # since the last step
        self._waiting: list[Pass] = []  # from before it, for other optimizers
        self._before: dict[int, GradientVersions] = {}  # of the pass in progress
        self._after: dict[int, GradientVersions] = {}  # of the last
        # Reading every version at every pass would cost too much. While each pass of a step writes
        # to one gradient per optimizer, the sentinel, the next step's look at that one alone.
        self._sentinels: dict[int, tuple[int, int, int]] = {}  # its group, its place and its id
        self._not_zero: set[int] = set()  # optimizers whose sentinel the last pass left so
        self._usual = 0  # the passes of such a step
        self._is_sampled = self._zeroes_unseen = False

    def _sentinel(self, optimizer: Any) -> Any:
        group, place, identity = self._sentinels.get(id(optimizer), _NO_SENTINEL)
        try:
            found = optimizer.param_groups[group]["params"][place]
        except IndexError:
            return None
        return found if id(found) == identity else None

    def _versions(self, optimizer: Any) -> GradientVersions:
        if not self._is_sampled:
            return gradient_versions(parameters_of(optimizer))
        sentinel = self._sentinel(optimizer)
        gradient = None if sentinel is None else sentinel.grad
        return {} if gradient is None else {id(sentinel): gradient_version(gradient)}

    def begin(self, new: Pass, optimizers: list[Any]) -> None:
        if self.pending and not self.pending[-1].has_ended:  # it raised
            self.pending.pop()
        self._is_sampled = len(self.pending) < self._usual and not self._waiting
        self._before = {}
        for optimizer in optimizers:
            self._before[id(optimizer)] = self._versions(optimizer)
            if self.pending or self._waiting:
                self._note_clearing(optimizer)
        self.pending.append(new)
        del self.pending[:-MAX_KEPT]

    def end(self, optimizers: list[Any]) -> None:
        if not self.pending:
            return
        last, self._after, self._not_zero = self.pending[-1], {}, set()
        last.has_ended = True
        for optimizer in optimizers:
            key = id(optimizer)
            after = self._after[key] = self._versions(optimizer)
            before = self._before.get(key)
            reached = frozenset(dict(after.items() - before.items()) if before else after)
            if not reached:
                if self._is_sampled and any(p.grad is not None for p in parameters_of(optimizer)):
                    last.reached[key], last.is_guess = frozenset((0,)), True
                continue
            if not self._is_sampled:
                sentinel = self._sentinel(optimizer)
                if sentinel is None or id(sentinel) not in reached:
                    sentinel = self._choose_sentinel(optimizer, reached)
                if _is_small(sentinel.grad) and sentinel.grad.any():
                    self._not_zero.add(key)
            alike = self.pending[-2].reached.get(key) if len(self.pending) > 1 else None
            last.reached[key] = alike if alike and alike == reached else reached

    def _choose_sentinel(self, optimizer: Any, reached: frozenset[int]) -> Any:
        found = [
            (number, place, one)
            for number, group in enumerate(optimizer.param_groups)
            for place, one in enumerate(group["params"])
            if id(one) in reached
        ]
        number, place, chosen = next((one for one in found if _is_small(one[2].grad)), found[0])
        if len(self._sentinels) > MAX_KEPT:  # a script may make optimizers without end
            self._sentinels.clear()
        self._sentinels[id(optimizer)] = number, place, id(chosen)
        return chosen

    def _note_clearing(self, optimizer: Any) -> None:
        key = id(optimizer)
        after, now = self._after.get(key, {}), self._before[key]
        touched = {one for one in after if now.get(one) != after[one]}
        # Zeroing through `.data` moves no version counter.
        sentinel = self._sentinel(optimizer) if key in self._not_zero and not touched else None
        if sentinel is not None and not sentinel.grad.any():
            touched, self._zeroes_unseen = set(after), True
        if not touched:
            return
        left = [
            one.grad
            for one in parameters_of(optimizer)
            if one.grad is not None and (id(one) in touched or id(one) not in after)
        ]
        is_cleared = then(lambda now: not any(now.norms), measure_any(left)) if left else True
        for one in (*self._waiting, *self.pending):
            was_cleared = one.cleared.get(key, False)
            is_touched = key in one.reached and (one.is_guess or one.reached[key] <= touched)
            if is_touched and was_cleared is not True:
                one.cleared[key] = then(max, is_cleared, was_cleared)

    def are_touched(self, optimizer: Any) -> bool:
        """Whether a gradient that the last pass wrote to has been written to since, or is gone."""
        after, sentinel = self._after.get(id(optimizer), {}), self._sentinel(optimizer)
        return id(sentinel) in after and gradient_version(sentinel.grad) != after[id(sentinel)]

    def applied_by(self, optimizer: Any, is_plain: bool) -> Applied:
        key = id(optimizer)
        if len(self.pending) == 1 and not self._waiting:
            return all_kept(self.pending)
        own = [one for one in (*self._waiting, *self.pending) if key in one.reached]
        if not own or self._are_replaced(optimizer):
            return all_kept(self.pending)
        # A seeded pass goes on from where another stopped, whose loss is then the one.
        if not is_plain or any(one.seeded for one in own):
            own = [one for one in self._waiting if key in one.reached] + self.pending
        # The last one stays in any case: a script that clears it has still computed this loss.
        return own, [one is not own[-1] and one.cleared.get(key, False) for one in own]

    def _are_replaced(self, optimizer: Any) -> bool:
        """Then the script has gathered the passes' gradients by itself, and may have used all."""
        after = self._after.get(id(optimizer), {})
        now = self._versions(optimizer)
        return any(now[key][0] != after[key][0] for key in now if key in after)

    def close(self, stepped: Iterable[tuple[int, list[Pass], Any]]) -> None:
        """A step is over: each optimizer's id and passes. Only others can count for a later one."""
        done, used, is_regular = set(), set(), not self._zeroes_unseen
        for key, own, _ in stepped:
            done.add(key)
            used.update(own)
            sentinel = self._sentinels.get(key, _NO_SENTINEL)[2]
            for one in self.pending:
                is_regular = is_regular and sentinel in one.reached.get(key, ())
        self._usual = len(self.pending) if is_regular else 0
        self._waiting = [
            one
            for one in (*self._waiting, *self.pending)
            if one not in used
            and done.isdisjoint(one.reached)
            and any(one.cleared.get(key) is not True for key in one.reached)
        ][-MAX_WAITING:]
        self.pending = []


def _is_small(gradient: Any) -> bool:
    """Whether it can be read at once and at no cost."""
    if type(gradient) is not sys.modules["torch"].Tensor or not gradient.is_cpu:
        return False
    is_dense = gradient.layout is sys.modules["torch"].strided and not gradient.is_nested
    return bool(is_dense and 0 < gradient.numel() <= _FEW_VALUES and not is_freed(gradient))
