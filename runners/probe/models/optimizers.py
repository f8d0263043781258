"""The job's optimizers, numbered in the order in which they first step, and stand-ins for them."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from .pieces import Piece


def parameters_of(optimizer: Any) -> list[Any]:
    found: list[Any] = []
    for group in optimizer.param_groups:
        found += group["params"]
    return found


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.Parameter)


@dataclass
class OptimizerState:
    reference: weakref.ref[Any]
    number: int | None = None
    stepped: bool = False
    retired: bool = False  # it stepped in an earlier run, and has not in this one
    leads: int = 0  # steps in which it was the first
    # By the number of each that has stepped after it, with no backward pass between: the lead at
    # which that last happened, and how many leads that was after the time before.
    followers: dict[int, tuple[int, int]] = field(default_factory=dict)
    inner: bool = False  # another optimizer steps it
    outer: bool = False  # it is an engine, which steps others


class Optimizers:
    def __init__(self) -> None:
        self._known: dict[int, OptimizerState] = {}
        self._count = 0
        self._leader: OptimizerState | None = None  # the first of the latest step

    def __len__(self) -> int:
        return len(self._known)

    def know(self, optimizer: Any) -> OptimizerState:
        key, known = id(optimizer), self._known
        if key not in known:
            known[key] = OptimizerState(weakref.ref(optimizer, lambda _: known.pop(key, None)))
        return known[key]

    def number(self, optimizer: Any) -> int:
        known = self.know(optimizer)
        if known.number is None:
            known.number, self._count = self._count, self._count + 1
        return known.number

    def restart(self) -> None:
        self._count = 0
        for known in list(self._known.values()):
            known.number, known.stepped, known.leads, known.followers = None, False, 0, {}

    def retire(self) -> None:
        for known in list(self._known.values()):
            known.retired |= known.stepped

    def live(self) -> list[Any]:
        """Those that may step in their own right."""
        found = []
        for known in list(self._known.values()):
            if not (known.inner or known.retired) and (optimizer := known.reference()) is not None:
                found.append(optimizer)
        return found

    def note_step(self, optimizer: Any, before: list[int]) -> None:
        """It has stepped, after these others and with no backward pass since."""
        known = self.know(optimizer)
        known.stepped, known.retired = True, False
        if not before:
            known.leads += 1
            self._leader = known
        elif (leader := self._leader) is not None:
            last, _ = leader.followers.get(self.number(optimizer), (0, 1))
            leader.followers[self.number(optimizer)] = leader.leads, leader.leads - last

    def in_use(self, stepping: Any) -> list[Any]:
        """The one that is stepping, those that have, then those that wait for their turn.

        One that waits is left out if its parameters are another's, or an engine's master weights.
        """
        used, taken = [stepping], set(map(id, parameters_of(stepping)))
        for known in sorted(self._known.values(), key=lambda known: not known.stepped):
            optimizer = known.reference()
            if optimizer is None or optimizer is stepping or known.inner or known.retired:
                continue
            held = parameters_of(optimizer)
            own = set(map(id, held))
            # Master weights are plain tensors, and their optimizer may be the engine's.
            is_part = self.know(stepping).outer and not any(map(_is_parameter, held))
            if known.stepped or (own.isdisjoint(taken) and not is_part):
                used.append(optimizer)
                taken |= own
        return sorted(used, key=self.number)

    def may_follow(self, stepped: list[int]) -> bool:
        """Whether another optimizer looks about to step before the next backward pass.

        A step that waits for one is lost in a kill, so it waits only where that one is due by its
        rhythm so far. An update that comes unexpected shows in the next step's checksums.
        """
        if (leader := self._leader) is None:
            return False
        for known in list(self._known.values()):
            optimizer = known.reference()
            if optimizer is None or known.number is None or known.number in stepped:
                continue
            last, every = leader.followers.get(known.number, (0, 1))
            if leader.leads == last + every and any(
                parameter.grad is not None for parameter in parameters_of(optimizer)
            ):
                return True
        return False


class Engine:
    """Stands in for an optimizer whose step is more than a step of torch's.

    Such an optimizer keeps master weights or partitions of them, calls torch's optimizers on
    those, or none when it skips, and then writes the result into the model. The step that is
    recorded is its own, and the parameters are the model's.
    """

    # Why the ranks' weights need not agree at the end of a step, if they need not.
    unsettled: str | None = None
    # The name of its rule, where no optimizer's class gives it.
    kind: str | None = None
    # Whether it applies what backward passes have left in each parameter's `grad`.
    applies_grad = False
    # Whether a parameter that it shares with another optimizer counts as the other's.
    holds_loosely = False

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.pinned: list[dict[str, Any]] | None = None  # `param_groups` for the length of a step

    @property
    def owner(self) -> Any:
        return self._owner()

    def optimizers(self) -> list[Any]:
        """Those of torch's that it steps."""
        return []

    def trained(self) -> list[list[Any]]:
        """For each group of those optimizers, the model's parameters that it updates."""
        raise NotImplementedError

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        """What is applied to each, as the first of its optimizers steps. None if none is whole."""
        return None

    def pieces(self) -> list[Piece]:
        """What this rank updates of the parameters that its adapter declares to be in pieces."""
        return []

    def gradient_of(self, held: Any) -> Any:
        """Of a piece's `held`, as the optimizer that holds it steps."""
        return held.grad

    def gradient_scale(self, options: dict[str, Any]) -> Any:
        """What an optimizer that steps with these keyword arguments divides gradients by."""
        return None

    def max_norm(self) -> float | None:
        """The norm to which its step clips the gradients: inf for none, None if that is unknown."""
        return None

    def settings(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers() for group in optimizer.param_groups]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if self.pinned is not None:
            return self.pinned
        groups = () if self.owner is None else zip(self.settings(), self.trained())
        return [{**settings, "params": parameters} for settings, parameters in groups]

    @property
    def state(self) -> Any:
        return next((optimizer.state for optimizer in self.optimizers()), {})


def innermost(optimizer: Any) -> Any:
    """The optimizer whose rule an update follows."""
    if isinstance(optimizer, Engine):
        return next(iter(optimizer.optimizers()), optimizer.owner)
    return members(optimizer)[0]


def members(optimizer: Any) -> list[Any]:
    """Those that a container steps, which has no settings of its own; or the optimizer itself."""
    held = None if getattr(optimizer, "defaults", True) else vars(optimizer).get("optimizers")
    is_container = isinstance(held, list) and all(hasattr(one, "param_groups") for one in held)
    return held if held and is_container else [optimizer]
