"""Pairs each parameter of the candidate with the reference's: by name, content, then order."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np

from tracker.compare.alignment import ALIKE, Alignment, Order, align, may_be_equal
from tracker.compare.experts import is_expert, told_apart
from tracker.compare.parameters import (
    Block,
    FullParam,
    fused_candidates,
    parameters_of,
    stage_assignments,
)
from tracker.compare.recording import weight_tolerance
from tracker.compare.shards import Shard
from tracker.errors import UsageError

_MAX_STAGE_ASSIGNMENTS, _MAX_EXPERT_ASSIGNMENTS = 4, 6  # that are tried

Params = list[FullParam]


@dataclass(frozen=True, eq=False)
class Pair:
    reference: FullParam
    candidate: FullParam
    alignment: Alignment
    by: str

    @property
    def starts_equal(self) -> bool:
        return self.alignment.hides_weights or self.alignment.starts_equal

    @property
    def names(self) -> tuple[str, ...]:
        """The reference's, and the other name of a tied parameter if the candidate uses that."""
        is_alias = self.candidate.name in self.reference.row.aliases
        return (*self.reference.names, *[self.candidate.name] * is_alias)


@dataclass(frozen=True)
class Matching:
    pairs: Sequence[Pair] = ()  # in the reference's order
    only_reference: Sequence[FullParam] = ()
    only_candidate: Sequence[FullParam] = ()
    # Parameters of one name whose shapes do not agree under any layout. They are unmatched too.
    wrong_shape: Sequence[tuple[FullParam, FullParam]] = ()

    @property
    def unmatched(self) -> list[FullParam]:
        return [*self.only_reference, *self.only_candidate]

    @property
    def is_complete(self) -> bool:
        return not self.unmatched and all(pair.starts_equal for pair in self.pairs)

    @property
    def unlike_gradients(self) -> int:
        return sum(pair.alignment.grad_error >= ALIKE for pair in self.pairs)

    @property
    def quality(self) -> tuple[int, int]:
        informative = {pair.reference for pair in self.pairs if not pair.reference.is_constant}
        equal = informative - {pair.reference for pair in self.pairs if not pair.starts_equal}
        # By name, since finer stages count the same parameter more often.
        unmatched = {param.name for param in self.unmatched}
        held = sum(len(param.ranks) * len(param.names) for param in equal)
        return held, -len(unmatched)


class NameMapping:
    """`--map`: from `[RANK:]NAME` in the candidate to a name in the reference.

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
            prefix = re.match(r"([0-9]+):", source)
            rank, name = (int(prefix[1]), source[prefix.end() :]) if prefix else (None, source)
            pattern = re.escape(name.strip(".")).replace(r"\*", "([^.]+)")
            ending = r"(?:\.|$)" if pattern else ""
            self._rules.append((source, rank, re.compile(pattern + ending), target))
        self._rules.sort(key=lambda rule: (rule[1] is None, -len(rule[0])))
        self.names_a_rank = any(rank is not None for _, rank, _, _ in self._rules)

    def target(self, param: FullParam) -> str | None:
        for _, rank, pattern, target in self._rules:
            if rank in (None, *param.ranks) and (found := pattern.match(param.name)):
                for part in found.groups():
                    target = target.replace("*", part, 1)
                return f"{target.strip('.')}.{param.name[found.end() :]}".strip(".")
        return None

    def check(self, reference: Sequence[FullParam], candidate: Sequence[FullParam]) -> None:
        for source, rank, pattern, _ in self._rules:
            if not any(rank in (None, *p.ranks) and pattern.match(p.name) for p in candidate):
                raise UsageError(f"the mapping names {source}, which the candidate does not have.")
        known = {name for param in reference for name in (param.name, *param.row.aliases)}
        for param in candidate:
            if (target := self.target(param)) is not None and target not in known:
                raise UsageError(
                    f"the mapping takes {param.name} to {target}, which the reference lacks."
                )


def match(reference: Sequence[Shard], candidate: Sequence[Shard], mapping: NameMapping) -> Matching:
    """The best matching over the ways in which each run's ranks may form stages."""
    our_options = [parameters_of(reference, stages) for stages in stage_assignments(reference)]
    their_options = [parameters_of(candidate, stages) for stages in stage_assignments(candidate)]
    if mapping.names_a_rank:  # a rank that is named does not share its names with every other
        their_options = their_options[1:] or their_options
    mapping.check(our_options[0], their_options[0])
    plainest = our_options[0], their_options[0]
    options = sorted(product(our_options, their_options), key=lambda params: -_explained(*params))
    if {param.name for param in plainest[0]} <= {param.name for param in plainest[1]}:
        options.sort(key=lambda params: params != plainest)
    tried = []
    for ours, theirs in options[:_MAX_STAGE_ASSIGNMENTS]:
        tried.append((matching := _Matcher(ours, theirs, mapping).run(), (ours, theirs)))
        named = all(pair.by in ("name", "mapping") for pair in matching.pairs)
        equal = all(pair.starts_equal for pair in matching.pairs)
        if not matching.unmatched and (equal or (named and len(our_options) == 1)):
            break
    best, staged = max(tried, key=lambda option: option[0].quality)
    if (best.is_complete and staged == plainest) or mapping.names_a_rank:
        return best
    stagings = [plainest] if staged == plainest else [plainest, staged]
    for apart in sorted(_with_experts_apart(stagings, mapping), key=_merit, reverse=True)[:1]:
        # Unless its names say so, only equal weights show that a model has experts.
        sides = (side for pair in apart.pairs for side in (pair.reference, pair.candidate))
        is_named = any(side.expert_rank is not None and is_expert(side) for side in sides)
        if apart.quality >= best.quality if is_named else apart.quality[0] > best.quality[0]:
            return apart
    return best


def _merit(matching: Matching) -> tuple[int, ...]:
    """Experts may begin as copies of one, and then only their gradients tell them apart."""
    return *matching.quality, -matching.unlike_gradients


def _with_experts_apart(
    stagings: list[tuple[Params, Params]], mapping: NameMapping
) -> Iterator[Matching]:
    options: list[tuple[Params, Params]] = []
    for ours, theirs in stagings:
        our_splits, their_splits = list(told_apart(ours, theirs)), list(told_apart(theirs, ours))
        options += [*product([ours], their_splits), *product(our_splits, [theirs])]
        options += [both for both in product(our_splits, their_splits) if not _odd_names(*both)]
    options.sort(key=lambda o: (-_explained(*o), abs(len(o[0]) - len(o[1])), _odd_names(*o)))
    for ours, theirs in options[:_MAX_EXPERT_ASSIGNMENTS]:
        yield (matching := _Matcher(ours, theirs, mapping).run())
        if matching.is_complete and not matching.unlike_gradients:
            break


def _odd_names(reference: Params, candidate: Params) -> int:
    return len({param.name for param in reference} ^ {param.name for param in candidate})


def _explained(reference: list[FullParam], candidate: list[FullParam]) -> int:
    """How many shards make up a whole whose norm the other run has too. It is quick to tell."""
    sides = [[p for p in params if not p.is_constant] for params in (reference, candidate)]
    dtypes = {dtype for params in sides for param in params for dtype in param.dtypes}
    tolerance, count = weight_tolerance(*dtypes), 0
    for own, other in (sides, sides[::-1]):
        norms = np.array([norm for param in other for norm in param.agreed_norms])
        for param in own:
            if any((abs(norms - norm) <= tolerance * norm).any() for norm in param.agreed_norms):
                count += len(param.shards)
    return count


class _Matcher:
    def __init__(
        self, reference: list[FullParam], candidate: list[FullParam], mapping: NameMapping
    ) -> None:
        self._ours, self._theirs, self._mapping = reference, candidate, mapping
        self._places = {param: place for place, param in enumerate(reference)}
        self._named: dict[str, list[FullParam]] = {}
        for param in reference:
            for name in {param.name, *param.row.aliases, *param.row.tied}:
                self._named.setdefault(name, []).append(param)
        self._pairs: dict[FullParam, Pair] = {}  # by the candidate's parameter
        self._taken: set[FullParam] = set()
        self._mixed: set[str] = set()  # the candidate's modules with values in another order

    def run(self) -> Matching:
        # Constants come last: they learn from their neighbours what they are.
        ordered = sorted(self._theirs, key=lambda param: param.is_constant)
        for param in ordered:
            if self._mapping.target(param) is not None:
                self._by_name(param)
        if {self._same_name(param) for param in ordered} >= set(self._ours):
            self._each(ordered, self._by_name)
        self._each(ordered, self._by_content)
        self._each(sorted(ordered, key=lambda param: -param.name.count(".")), self._match_fused)
        self._match_split_params()
        renamed = self._renamed_blocks()
        self._each([param for param in ordered if param.block not in renamed], self._by_name)
        for _, block in groupby(self._theirs, lambda param: param.block):
            self._by_order(list(block))
        self._each(ordered, self._by_name)
        untaken, unpaired = self._untaken(), self._unpaired()
        same_names = ((self._same_name(param), param) for param in unpaired)
        wrong_shape = [(ours, theirs) for ours, theirs in same_names if ours and ours in untaken]
        pairs = sorted(dict.fromkeys(self._pairs.values()), key=self._place)
        return Matching(pairs, untaken, unpaired, wrong_shape)

    def _each(self, params: list[FullParam], attempt: Callable[[FullParam], None]) -> None:
        for param in params:
            if param not in self._pairs and self._mapping.target(param) is None:
                attempt(param)

    def _align(self, ours: FullParam, theirs: FullParam) -> Alignment | None:
        order = Order.SAME
        if theirs.module in self._mixed:
            order = Order.MIXED
        elif theirs.is_constant and (self._mixed or self._may_interleave(ours, theirs)):
            order = Order.MAYBE_MIXED
        return align(ours, theirs, order)

    def _may_interleave(self, ours: FullParam, theirs: FullParam) -> bool:
        """Its shards may, unless the other gradients differ too, which is reason enough."""
        errors = (pair.alignment.grad_error for pair in self._pairs.values())
        return ours.row.shape != theirs.row.shape and all(error < ALIKE / 5 for error in errors)

    def _pair(self, ours: FullParam, theirs: FullParam, found: Alignment, by: str) -> None:
        by = "name" if by != "mapping" and ours is self._same_name(theirs) else by
        pair = Pair(ours, theirs, found, by)
        self._pairs.update(dict.fromkeys(theirs.parts or [theirs], pair))
        self._taken.update(ours.parts or [ours])
        if found.is_mixed:
            self._mixed.add(theirs.module)

    def _same_name(self, param: FullParam) -> FullParam | None:
        name = self._mapping.target(param) or param.name
        known = (self._named[own] for own in (name, *param.row.tied) if own in self._named)
        found = next(known, [])
        found = [ours for ours in found if ours.name == name] or found
        found = [ours for ours in found if ours.row.model == param.row.model] or found
        found = [ours for ours in found if ours.block == param.block] or found
        return found[0] if len(found) == 1 else None

    def _by_name(self, param: FullParam) -> None:
        ours = self._same_name(param)
        if ours is not None and (found := self._align(ours, param)):
            self._pair(ours, param, found, "mapping" if self._mapping.target(param) else "name")

    def _by_content(self, param: FullParam) -> None:
        """Among equal weights, as in layers that began as copies, the gradients choose."""
        same_name = self._same_name(param)
        options = []
        for ours in sorted(self._ours, key=lambda p: (p is not same_name, p in self._taken)):
            if ours.is_constant != param.is_constant or not may_be_equal(ours, param):
                continue
            # A sum and a norm are too little to tell constants apart by.
            found = align(ours, param, rearranged=not param.is_constant)
            if found is None or not found.starts_equal:
                continue
            alike = ours.has_grad and param.has_grad and found.grad_error < ALIKE
            if alike or not param.is_constant:
                error = round(found.grad_error if alike else ALIKE, 3)
                options.append(((error, ours in self._taken), ours, found))
            if alike and ours not in self._taken and found.grad_error < ALIKE / 1000:
                break
        if options:
            _, ours, found = min(options, key=lambda option: option[0])
            self._pair(ours, param, found, "content")

    def _match_fused(self, param: FullParam) -> None:
        # What an optimizer holds outside any module is a second copy of the model's parameters.
        unmatched = self._untaken() if param.row.module else [p for p in self._ours if p.has_grad]
        for ours in fused_candidates(param, unmatched):
            if (found := self._align(ours, param)) and self._is_fusion(ours, found):
                self._pair(ours, param, found, "content")
                break

    def _match_split_params(self) -> None:
        for ours in sorted(self._untaken(), key=lambda ours: ours.is_constant):
            for theirs in fused_candidates(ours, self._unpaired()):
                if (found := self._align(ours, theirs)) and self._is_fusion(theirs, found):
                    self._pair(ours, theirs, found, "content")
                    break

    def _is_fusion(self, fused: FullParam, found: Alignment) -> bool:
        """Constants are taken as fused only beside weights that were."""
        sides = (side for pair in self._pairs.values() for side in (pair.reference, pair.candidate))
        modules = [part.module for part in fused.parts]
        beside = any([part.module for part in side.parts] == modules for side in sides)
        return found.starts_equal and (beside or not fused.is_constant)

    def _renamed_blocks(self) -> set[Block]:
        renamed = {param.block for param, pair in self._pairs.items() if pair.by == "content"}
        owners: dict[FullParam | None, Block] = {}
        for param in self._theirs:
            same_name = self._same_name(param)
            if same_name is not None and owners.setdefault(same_name, param.block) != param.block:
                renamed.add(param.block)
        return renamed

    def _by_order(self, block: list[FullParam]) -> None:
        """Fill the gaps between parameters that are matched with those that lie between theirs."""
        for index, param in enumerate(block):
            if param in self._pairs or self._mapping.target(param) is not None:
                continue
            sides = block[:index][::-1], block[index + 1 :]
            before, after = (next(self._anchors(side), None) for side in sides)
            start = before[1] + 1 if before else after[1] - after[0] if after else 0
            stop = after[1] if after and after[1] > start else len(self._ours)
            gap = self._ours[max(start, 0) : stop]
            free = [ours for ours in gap if ours not in self._taken]
            # A replica on another stage is paired a second time, if it stands just where it should.
            again = gap[:1] if param.is_constant and (before or after) else []
            for ours in (*sorted(free, key=lambda ours: ours.leaf != param.leaf), *again):
                if found := self._align(ours, param):
                    self._pair(ours, param, found, "order")
                    break

    def _anchors(self, params: list[FullParam]) -> Iterator[tuple[int, int]]:
        """How far off each matched parameter is, and its place in the reference."""
        for far, param in enumerate(params, 1):
            if param in self._pairs:
                yield far, self._place(self._pairs[param])

    def _place(self, pair: Pair) -> int:
        return self._places[(pair.reference.parts or [pair.reference])[0]]

    def _untaken(self) -> list[FullParam]:
        return [param for param in self._ours if param not in self._taken]

    def _unpaired(self) -> list[FullParam]:
        return [param for param in self._theirs if param not in self._pairs]
