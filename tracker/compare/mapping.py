"""A user's own word on which parameter is which."""

import re
from collections.abc import Mapping, Sequence

from tracker.compare.units import Unit
from tracker.errors import UsageError

_RANK = re.compile(r"(?:([0-9]+):)?(.*)", re.DOTALL)


class NameMapping:
    """From `[RANK:]NAME` in the candidate to a name in the reference.

    A name may be a module's, and then covers the parameters in it. `*` stands for one part of a
    dotted name, and is carried over to the `*` in the same place on the other side.
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._rules = []
        for source, target in entries.items():
            if not (isinstance(source, str) and isinstance(target, str)):
                raise UsageError(f"the mapping {source!r}: {target!r} is not a pair of names.")
            if target.count("*") > source.count("*"):
                raise UsageError(f"the mapping {source}={target} has more * on the right.")
            found = _RANK.fullmatch(source)
            assert found is not None
            pattern = re.escape(found[2].strip(".")).replace(r"\*", "([^.]+)")
            rank = None if found[1] is None else int(found[1])
            ending = r"(?:\.|$)" if pattern else ""
            self._rules.append((source, rank, re.compile(pattern + ending), target))
        self._rules.sort(key=lambda rule: (rule[1] is None, -len(rule[0])))

    @property
    def ranks(self) -> set[int]:
        return {rank for _, rank, _, _ in self._rules if rank is not None}

    def target(self, unit: Unit) -> str | None:
        for _, rank, pattern, target in self._rules:
            if rank in (None, *unit.ranks) and (found := pattern.match(unit.name)):
                for part in found.groups():
                    target = target.replace("*", part, 1)
                return f"{target.strip('.')}.{unit.name[found.end() :]}".strip(".")
        return None

    def check(self, reference: Sequence[Unit], candidate: Sequence[Unit]) -> None:
        for source, rank, pattern, _ in self._rules:
            if not any(rank in (None, *u.ranks) and pattern.match(u.name) for u in candidate):
                raise UsageError(f"the mapping names {source}, which the candidate does not have.")
        known = {name for unit in reference for name in (unit.name, *unit.parameter.aliases)}
        for unit in candidate:
            if (target := self.target(unit)) is not None and target not in known:
                raise UsageError(
                    f"the mapping takes {unit.name} to {target}, which the reference does not have."
                )
