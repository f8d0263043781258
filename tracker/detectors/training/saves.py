"""Which of a job's parameters the files of one step hold, by value or by name."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracker.analysis.steps import Parameter
from tracker.detectors.training.checkpoints import endings
from tracker.runners.probe.events import Event


class Held(NamedTuple):
    """A parameter on one rank, at the time of a save."""

    rank: int
    parameter: Parameter
    digest: int | None  # None where the step has no checksums
    is_trained: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.parameter.model, self.parameter.name


class _Tensor(NamedTuple):
    key: str
    size: int
    dtype: str
    digest: int
    path: str


class Saves:
    def __init__(self, events: Sequence[Event], held: Sequence[Held]) -> None:
        tensors = [
            _Tensor(key, math.prod(shape), dtype, int(digest, 16), event["path"])
            for event in events
            for key, shape, dtype, digest in event.get("tensors", ())
        ]
        self.has_placeholders = any(not tensor.size for tensor in tensors)
        self.is_distributed = any(event.get("distributed") for event in events)
        self.is_for_resuming = any(event.get("optimizers") for event in events)
        tensors = [tensor for tensor in tensors if tensor.size]
        self.is_empty = not tensors
        self.digests = {tensor.digest for tensor in tensors}
        self.path: str = events[0]["path"]
        # The parameters that it is seen to hold, and whether one stands under its own name.
        self.found: list[Held] = []
        self.is_state_dict = False
        self._sizes: dict[tuple[str, str], int] = {}  # the largest tensor that may be each
        self._others: list[_Tensor] = []  # that stand for no parameter
        self._has_changed_base = False
        by_value: dict[int, list[Held]] = defaultdict(list)
        by_name: dict[str, list[Held]] = defaultdict(list)
        for one in held:
            if one.digest is not None:
                by_value[one.digest].append(one)
            for name in _spellings(one.parameter):
                by_name[name].append(one)
        for tensor in tensors:
            named = next(filter(None, map(by_name.get, endings(tensor.key))), [])
            self._place(tensor, by_value.get(tensor.digest, []), named)
        self.models = {one.parameter.model for one in self.found}

    def _place(self, tensor: _Tensor, equal: list[Held], named: list[Held]) -> None:
        if equal:
            own = [one for one in named if one.digest == tensor.digest]
            # Weights that never changed may be equal by chance, as ones and zeros are.
            self._take(tensor, own or [one for one in equal if one.is_trained], bool(own))
            return
        if not named:
            self._others.append(tensor)
            return
        sized = [one for one in named if math.prod(one.parameter.shape) == tensor.size]
        for one in sized or named:
            self._sizes[one.key] = max(tensor.size, self._sizes.get(one.key, 0))
        self._has_changed_base |= not any(one.is_trained for one in named) and bool(sized)
        # Other values under the same name, size and dtype are an average's, or the gradients.
        first = (sized or named)[0]
        is_cast = first.digest is None or first.parameter.dtype != tensor.dtype
        if is_cast if sized else first.parameter.full_shape:
            self._take(tensor, sized or named, len({one.key for one in named}) == 1)

    def _take(self, tensor: _Tensor, found: list[Held], is_named: bool) -> None:
        if found and (not self.found or (is_named and not self.is_state_dict)):
            self.path = tensor.path
        self.found += found
        self.is_state_dict |= is_named and "." in found[0].parameter.name
        for one in found:
            self._sizes[one.key] = max(tensor.size, self._sizes.get(one.key, 0))

    def holds(self, one: Held) -> bool:
        """Whether it, or a replica or shard of it, is there in some form."""
        return one.key in self._sizes

    def is_gathered(self, one: Held) -> bool:
        whole = 1.5 * math.prod(one.parameter.shape)
        sizes = (self._sizes.get(one.key, 0), *(tensor.size for tensor in self._others))
        return max(sizes) >= whole

    def may_hold(self, missing: Sequence[Held]) -> bool:
        """As an export does that renames, casts and fuses, or merges adapters into their base."""
        sizes = {one.key: math.prod(one.parameter.shape) for one in missing}.values()
        weights = sum(tensor.size for tensor in self._others if "weight" in tensor.key)
        others = Counter(tensor.size for tensor in self._others if "running_" not in tensor.key)
        return self._has_changed_base or weights >= sum(sizes) or Counter(sizes) <= others


def _spellings(parameter: Parameter) -> Iterator[str]:
    yield parameter.name
    yield from parameter.aliases
    if ".default." in parameter.name:  # PEFT leaves its adapter's name out
        yield parameter.name.replace(".modules_to_save.default.", ".").replace(".default.", ".")
