"""Follows the files that a job saves, and matches their tensors to its parameters."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracker.analysis.majority import group_by
from tracker.analysis.state import Process
from tracker.analysis.steps import Parameter
from tracker.runners.probe.events import Event, RenamedEvent, SavedEvent, SavedTensor
from tracker.runners.probe.models.registry import WRAPPER_NAMES

_WRAPPERS = {"module", *WRAPPER_NAMES}

MAX_LISTED_SAVES = 200
Key = tuple[str, str]  # a model and a parameter's name


@dataclass
class Save:
    rank: int
    event: SavedEvent
    path: str  # where the file is now
    host: tuple[str, str] = ("", "")  # a node's key and a host: each may have a disk of its own


class PendingSaves:
    """The ranks' saves. Those of one step are judged together, once the next step is done."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[Save]] = defaultdict(list)

    def see(self, process: Process, event: Event) -> None:
        if (rank := process.rank) is None:
            return
        if isinstance(event, SavedEvent) and event.step:
            self._by_step[event.step].append(Save(rank, event, event.path, process.place[:2]))
        elif isinstance(event, RenamedEvent):
            follow_rename([s for s in self._by_step.get(event.step, ()) if s.rank == rank], event)

    def take_before(self, end: float) -> Iterator[tuple[int, list[Save]]]:
        for step in sorted(step for step in self._by_step if step < end):
            yield step, sorted(self._by_step.pop(step), key=lambda save: save.rank)


def not_overwritten(saves: Sequence[Save]) -> list[Save]:
    """Of ranks that write one file, the last to finish decides what it holds."""
    last = {(one.host, one.path): one.rank for one in sorted(saves, key=lambda s: s.event.time)}
    return [one for one in saves if one.event.distributed or last[one.host, one.path] == one.rank]


def listed_saves(saves: Iterable[Save]) -> list[list[int | str]]:
    """For a finding's evidence: the step and the path of each."""
    return [list(pair) for pair in dict.fromkeys((one.event.step, one.path) for one in saves)]


def follow_rename(saves: Sequence[Save], move: RenamedEvent) -> None:
    """A temporary name may be used for one file after another, so only the latest has moved."""
    if save := next((save for save in reversed(saves) if save.event.path == move.path), None):
        save.path = move.to


class Match(NamedTuple):
    """A tensor of a checkpoint, with the positions of the parameters that it could be."""

    tensor: int  # its position in the checkpoint
    digest: int
    positions: list[int]


def match_by_name(
    tensors: Sequence[SavedTensor], parameters: Sequence[Parameter]
) -> Iterator[Match]:
    """A key is a parameter's name behind any prefix, such as `state_dict.model.`."""
    named: dict[tuple[str, tuple[int, ...], str], list[int]] = defaultdict(list)
    for position, parameter in enumerate(parameters):
        for name in saved_names(parameter):
            named[name, parameter.shape, parameter.dtype].append(position)
    for index, tensor in enumerate(tensors):
        keys = ((name, tuple(tensor.shape), tensor.dtype) for name in suffixes(tensor.key))
        if positions := next(filter(None, map(named.get, keys)), None):
            yield Match(index, int(tensor.digest, 16), positions)


def saved_names(parameter: Parameter) -> set[str]:
    own = parameter.name  # PEFT saves it without its adapter's name
    peft = own.replace(".modules_to_save.default.", ".").replace(".default.", ".")
    return {own, peft, *parameter.aliases}


def suffixes(key: str) -> Iterator[str]:
    """The names that a key may stand for, the longest first."""
    parts = [part for part in key.split(".") if part not in _WRAPPERS]
    return (".".join(parts[start:]) for start in range(len(parts)))


class RankParameter(NamedTuple):
    """A parameter on one rank, at the time of a save."""

    rank: int
    parameter: Parameter
    digest: int | None  # None where the step has no checksums
    is_trained: bool

    @property
    def key(self) -> Key:
        return self.parameter.model, self.parameter.name

    @property
    def size(self) -> int:
        return math.prod(self.parameter.shape)


class Checkpoint:
    """The files of one step, and which of the job's parameters they hold, by value or by name."""

    def __init__(self, saves: Sequence[Save], parameters: Sequence[RankParameter]) -> None:
        events = [save.event for save in saves]
        tensors = [(save, t) for save in saves for t in save.event.tensors if 0 not in t.shape]
        self.is_empty = not tensors
        hollow = (t.key for event in events for t in event.tensors if 0 in t.shape)
        self.placeholders = {name for key in hollow for name in suffixes(key)}
        self.is_background = any(event.background for event in events)
        self.is_distributed = any(event.distributed for event in events)
        self.is_for_resuming = any(event.optimizers for event in events)
        self.digests = {int(tensor.digest, 16) for _, tensor in tensors}
        self.main = saves[0]  # the file that best stands for them
        self.found: list[RankParameter] = []
        self.is_state_dict = False  # some parameter is there under its own name
        self._sizes: dict[Key, int] = {}  # the largest tensor that may be each parameter
        self._unmatched: list[tuple[str, int]] = []  # the keys and sizes of the other tensors
        self._has_changed_base = False
        self._cast: set[tuple[int, Key]] = set()  # by their own rank, in another dtype
        by_value = group_by(parameters, lambda one: one.digest)
        by_name: dict[str, list[RankParameter]] = defaultdict(list)
        for one in parameters:
            for name in saved_names(one.parameter):
                by_name[name].append(one)
        for save, tensor in tensors:
            named = next(filter(None, map(by_name.get, suffixes(tensor.key))), [])
            found, is_named = self._match(tensor, by_value.get(int(tensor.digest, 16), []), named)
            self._cast.update(
                (one.rank, one.key)
                for one in named
                if one.rank == save.rank and one.parameter.dtype != tensor.dtype
                if one.size == math.prod(tensor.shape)
            )
            if found and (not self.found or (is_named and not self.is_state_dict)):
                self.main = save
            self.found += found
            self.is_state_dict |= is_named and "." in found[0].parameter.name
        self.models = {one.parameter.model for one in self.found}

    def _match(
        self, tensor: SavedTensor, equal: list[RankParameter], named: list[RankParameter]
    ) -> tuple[list[RankParameter], bool]:
        """The parameters that a tensor is seen to be, and whether it has their name."""
        size = math.prod(tensor.shape)
        if equal:
            own = [one for one in named if one.digest == equal[0].digest]
            # Weights that never changed may be equal by chance, as ones and zeros are.
            return self._note_size(own or [one for one in equal if one.is_trained], size), bool(own)
        if not named:
            self._unmatched.append((tensor.key, size))
            return [], False
        sized = [one for one in named if one.size == size]
        likely = self._note_size(sized or named, size)
        self._has_changed_base |= bool(sized) and not any(one.is_trained for one in named)
        # Other values under the same name, size and dtype are an average's, or the gradients.
        is_cast = likely[0].digest is None or likely[0].parameter.dtype != tensor.dtype
        if is_cast if sized else likely[0].parameter.full_shape:
            return likely, len({one.key for one in named}) == 1
        return [], False

    def _note_size(self, parameters: list[RankParameter], size: int) -> list[RankParameter]:
        for one in parameters:
            self._sizes[one.key] = max(size, self._sizes.get(one.key, 0))
        return parameters

    def holds(self, one: RankParameter) -> bool:
        """Whether it, or a replica or shard of it, is there in some form."""
        return one.key in self._sizes

    def has_shard(self, shard: RankParameter) -> bool:
        """Whether this rank's own values are there."""
        return shard.digest in self.digests or (shard.rank, shard.key) in self._cast

    def stands_for_model(self, missing: Sequence[RankParameter]) -> bool:
        """Whether, under other names, it is more than one layer's state or a few of its tensors."""
        names = {one.parameter.name for one in self.found if one.is_trained}
        children = {name.partition(".")[0] for name in names}
        is_most = len(children) > 1 and len(names) >= len({one.key for one in missing})
        return is_most or self.is_for_resuming

    def is_one_submodule(self, parameters: Sequence[RankParameter]) -> bool:
        """Whether it has all of one child of the model, and nothing else."""
        children = {one.parameter.name.partition(".")[0] for one in self.found}
        own = (one for one in parameters if one.parameter.name.partition(".")[0] in children)
        return len(children) == 1 and all(self.holds(o) for o in own if o.key[0] in self.models)

    def has_gathered(self, shard: RankParameter) -> bool:
        sizes = [self._sizes.get(shard.key, 0), *(size for _, size in self._unmatched)]
        return max(sizes) >= 1.5 * shard.size

    def may_hold(self, missing: Sequence[RankParameter]) -> bool:
        """As an export does that renames, casts and fuses, or merges adapters into their base."""
        sizes = {one.key: one.size for one in missing}.values()
        weights = sum(size for key, size in self._unmatched if "weight" in key)
        others = Counter(size for key, size in self._unmatched if "running_" not in key)
        return self._has_changed_base or weights >= sum(sizes) or Counter(sizes) <= others
