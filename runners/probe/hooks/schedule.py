"""Which of the instruments' hooks have anything to do, and when the others next will."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Callable, Optional

from .guard import Action

Key = tuple[str, Optional[str]]  # a hook, and the backend whose step it shows
Call = tuple[str, Action]  # with the name of its instrument
Listener = tuple[object, Action, Call]  # an instrument, its method, and how that is called


class Schedule:
    """A hook's calls are worked out once, and replayed until one of them sleeps or wakes."""

    def __init__(self, find: Callable[[str, str | None], list[Listener]]) -> None:
        self.plans: dict[Key, list[Call]] = {}
        self.asleep: dict[Action, float] = {}  # each with the step for which it wakes
        self.next_due = math.inf
        self._find = find
        self._idle: set[object] = set()
        self._listeners: dict[Key, list[Listener]] = {}
        self._keys: dict[Action, list[Key]] = {}

    def plan(self, hook: str, backend: str | None) -> list[Call]:
        key, plans = (hook, backend), self.plans  # another thread's `set_idle` may replace it
        if key not in self._listeners:
            self._listeners[key] = self._find(hook, backend)
            for _, method, _ in self._listeners[key]:
                self._keys.setdefault(method, []).append(key)
        asleep, idle = self.asleep, self._idle if backend else ()
        calls = plans[key] = [
            call
            for instrument, method, call in self._listeners[key]
            if method not in asleep and instrument not in idle
        ]
        return calls

    def set_idle(self, instrument: object, is_idle: bool) -> None:
        (self._idle.add if is_idle else self._idle.discard)(instrument)
        self.plans = {}

    def sleep(self, methods: Iterable[Action], until: float) -> None:
        self.next_due = min(self.next_due, until)
        for method in methods:
            self.asleep[method] = until
            self._replan(method)

    def wake(self, methods: Iterable[Action]) -> None:
        for method in methods:
            if self.asleep.pop(method, None) is not None:
                self._replan(method)

    def wake_for(self, step: float) -> None:
        self.wake([method for method, due in self.asleep.copy().items() if due <= step])
        self.next_due = min(self.asleep.copy().values(), default=math.inf)

    def _replan(self, method: Action) -> None:
        for key in self._keys.get(method, ()):
            self.plans.pop(key, None)
