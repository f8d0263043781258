"""Keeps an attempt's bonds: makes them, proves them, and splits them when their slots part."""

import json
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.silence import matches
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology import proofs
from tracker.analysis.topology.bonds import Basis, Bond, BondArrays, Split, classes_of, copies_of
from tracker.analysis.topology.comparisons import Comparisons
from tracker.analysis.topology.declarations import declared_bonds
from tracker.analysis.topology.history import NEVER, History
from tracker.analysis.topology.intentions import Intentions
from tracker.analysis.topology.slots import Frame, Slots
from tracker.analysis.topology.suspicions import Suspicions
from tracker.analysis.topology.ties import tie_bonds
from tracker.analysis.topology.traffic import Traffic
from tracker.runners.probe.events import Event
from tracker.runners.probe.gradient_marks import REAL

# While whole digests show that all copies agree, later steps are decoded only now and then.
CLOSE_STEPS = 64
LOOK_EVERY = 16
_FRAMES_KEPT = 4


class Topology:
    """It sees each step before the detectors that ask it."""

    EVENTS = ("group", "collectives", "call", "instrument_failed", "switched_off")

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.slots, self.history = Slots({}), History()
        self.traffic, self.intentions = Traffic(), Intentions()
        self.bonds: dict[tuple[int, ...], Bond] = {}
        self.version = 0  # grows whenever slots or bonds change
        self.suspicions, self.comparisons = Suspicions(self), Comparisons()
        self.step = 0  # the latest
        # The last frame with detail. Once ranks are missing from it, also the last that had them.
        self.frames: deque[Frame] = deque(maxlen=_FRAMES_KEPT)
        self._steps_bound = self._steps_detailed = 0
        self.first_digests: dict[int, str] = {}  # of each rank's whole weights
        self.first_losses: dict[int, float] = {}
        self.first_rules: dict[int, str] = {}  # the optimizers' settings at the first update
        self.data_parts: dict[int, int] = {}  # which part of the data set a sampler gives each
        # Of the latest step only: its values if they were decoded, how its slots were
        # renumbered, and the bonds that it split.
        self.frame: Frame | None = None
        self.origins: NDArray[np.intp] | None = None
        self.splits: list[Split] = []
        # Replicas whose whole digests parted on a step without detail: the last step at which
        # they were equal, and that step.
        self.parted_unseen: dict[tuple[int, ...], tuple[int, int]] = {}
        self._whole: dict[tuple[int, ...], int] = {}  # when these ranks' were last equal
        self._whole_until: dict[tuple[int, ...], int] = {}  # the same, once they have parted
        # By rank and position: the step that logged a change of a frozen parameter, which is not
        # read at every step, and the first and last step at which it can have been made.
        self._changed_late: dict[tuple[int, int], tuple[int, int, int]] = {}
        self._compared_at = -1  # the last step with detail
        self._close_until = self._looks_skipped = 0
        self._gradients = proofs.EqualGradients()
        self._arrays: BondArrays | None = None

    def see_event(self, process: Process, event: Event) -> None:
        if process.rank is not None:
            self.traffic.see(process.rank, event)

    def findings(self, now):  # TRANSITION
        return ()

    def not_checked(self) -> Iterator[str]:
        return self.intentions.not_checked()

    @property
    def steps_compared(self) -> int:
        """Suspected replicas have no bond, and are followed through the frames."""
        suspected = self._steps_detailed if self.suspicions.upheld() else 0
        return max(self._steps_bound, suspected)

    def see_step(self, step: AlignedStep) -> None:
        self.step, self.frame, self.origins, self.splits = step.number, None, None, []
        self.intentions.see(step)
        self._follow_tables(step)
        for rank, own in step.ranks.items():
            for position, first, last in own.event.get("changed", ()):
                self._changed_late[rank, position] = step.number, first, last
        if step.number <= CLOSE_STEPS:
            self._note_start(step)
        frame = Frame(self.slots, step)
        all_whole = self._compare_wholes(step, bool(frame.detailed))
        if not frame.detailed or not len(self.slots):
            return
        self._looks_skipped += 1
        if not all_whole or step.number <= self._close_until or self._looks_skipped >= LOOK_EVERY:
            self._look(frame)
        if self.intentions.copies_agree:
            self._keep(frame)
        self._compared_at = step.number
        self.parted_unseen.clear()

    def _keep(self, frame: Frame) -> None:
        number = frame.step.number
        self._steps_bound += bool(number and self.bonds)
        self._steps_detailed += bool(number)
        self.comparisons.add(number, self._checked().comparable(frame.detailed))
        self.suspicions.see(split for split in self.splits if split.basis is Basis.CANDIDATE)
        while self.frames and set(frame.detailed).issuperset(self.frames[-1].detailed):
            self.frames.pop()
        self.frames.append(frame)

    def _note_start(self, step: AlignedStep) -> None:
        for rank, own in step.ranks.items():
            if "digest" in own.event:
                self.first_digests.setdefault(rank, own.event["digest"])
            if own.loss is not None:
                self.first_losses.setdefault(rank, own.loss)
            if "data_part" in own.event:
                self.data_parts.setdefault(rank, own.event["data_part"][0])
            if step.number and rank not in self.first_rules:
                self.first_rules[rank] = json.dumps([own.event.get("lr"), own.settings])

    def _follow_tables(self, step: AlignedStep) -> None:
        known = self.slots.tables
        changed = {r: own.table for r, own in step.ranks.items() if own.table is not known.get(r)}
        if all(r in known and table.skeleton == known[r].skeleton for r, table in changed.items()):
            known.update(changed)
            return
        earlier, self.slots = self.slots, Slots(known | changed)
        self.origins = origins = self.slots.origins(earlier)
        self.history.renumber(origins)
        self._gradients.renumber(origins)
        now = {was: slot for slot, was in enumerate(origins.tolist()) if was >= 0}
        bonds, self.bonds = self.bonds.values(), {}
        for bond in bonds:
            bond.slots = tuple(sorted(now[slot] for slot in bond.slots if slot in now))
        settings = self.attempt.run.settings
        declared = declared_bonds(self.slots, settings.copies or (), settings.shards or ())
        self._add([*bonds, *declared])
        self._close_until = step.number + CLOSE_STEPS
        self._changed()

    def _add(self, bonds: Iterable[Bond]) -> list[Bond]:
        """Returns those that are new. A set of slots has one bond, with the firmest basis."""
        added, firmness = [], list(Basis).index
        for bond in bonds:
            if len(bond.slots) < 2:
                continue
            known = self.bonds.setdefault(bond.slots, bond)
            if known is bond:
                added.append(bond)
            elif firmness(bond.basis) < firmness(known.basis):
                known.basis = bond.basis
            else:
                continue
            self._changed()
        return added

    def _changed(self) -> None:
        self._arrays = None
        self.version += 1

    def _checked(self) -> BondArrays:
        if self._arrays is None:
            self._arrays = BondArrays(list(self.bonds.values()), self.slots)
        return self._arrays

    def _compare_wholes(self, step: AlignedStep, detailed: bool) -> bool:
        """Whether whole digests alone show that every bond holds."""
        if not self.intentions.copies_agree:
            return True
        arrays, digests = self._checked(), {r: s.event.get("digest") for r, s in step.ranks.items()}
        all_whole, equal = not arrays.has_ties, set[int]()
        for ranks in arrays.rank_sets:
            distinct = set(map(digests.get, ranks)) - {None}
            if len(distinct) == 1:
                self._whole[ranks] = step.number
                if not detailed and len(seen := [r for r in ranks if digests.get(r)]) > 1:
                    equal.update(seen)
            elif distinct:
                all_whole = False
                if ranks in self._whole and not detailed:
                    self.parted_unseen.setdefault(ranks, (self._whole[ranks], step.number))
                if ranks in self._whole:
                    self._whole_until[ranks] = self._whole.pop(ranks)
        if not detailed and self._whole.keys() == arrays.rank_sets and any(digests.values()):
            self._steps_bound += bool(self._whole)
        self.comparisons.add(step.number, frozenset(equal))
        return all_whole and not arrays.broken.any()

    def _look(self, frame: Frame) -> None:
        self.frame, self._looks_skipped, history = frame, 0, self.history
        if (history.first_step == NEVER).any():
            self._bond_new(np.flatnonzero(history.begin(frame)).tolist())
        if self.intentions.copies_agree:
            self._check(frame, self._checked())
            if 0 < frame.step.number <= proofs.LAST_GRADIENT_STEP:
                found = self._gradients.see(frame, history)
                self._bond_by_gradients(
                    [b for b in found if not self.is_named_shard(b.slots[0])], frame
                )
        history.add(frame)

    def is_named_shard(self, slot: int) -> bool:
        return matches(self.slots[slot].name, self.attempt.run.settings.shards or ())

    def _bond_new(self, new: list[int]) -> None:
        if self.attempt.run.settings.shards:
            new = [slot for slot in new if not self.is_named_shard(slot)]
        self._add(proofs.candidates(proofs.namesakes(self.slots, new), self.history))
        self._add(tie_bonds(self.slots, self.history, new))

    def _bond_by_gradients(self, bonds: list[Bond], frame: Frame) -> None:
        history = self.history
        for bond in self._add(bonds):
            classes = classes_of(bond.slots, history.first)
            copies = copies_of(self.slots, classes, history.first, history.first_norms, frame.marks)
            bond.split = Split(0, -1, bond.basis, bond.tie, copies)
            self.splits.append(bond.split)

    def _check(self, frame: Frame, arrays: BondArrays) -> None:
        if not arrays.bonds:
            return
        lowest, highest = arrays.spread(frame.digests, frame.present)
        unequal = lowest < highest
        if arrays.unproven.any():
            moved = arrays.everywhere(frame.present & (frame.digests != self.history.last))
            same_gradient = arrays.same_real_gradient(frame)
            for index in np.flatnonzero(arrays.unproven & ~arrays.broken & (moved | unequal)):
                bond = arrays.bonds[index]
                if unequal[index]:
                    is_proven = same_gradient[index] and not self._are_twins(bond, frame)
                else:
                    is_proven = same_gradient[index] or self._proves(bond, frame)
                if is_proven:
                    bond.basis = Basis.OBSERVED
                    self._changed()
        for index in np.flatnonzero(unequal & ~arrays.broken):
            self._split(arrays.bonds[index], frame)
        if arrays.broken.any():
            for index in np.flatnonzero(
                arrays.broken & ~unequal & arrays.everywhere(frame.present)
            ):
                bond = arrays.bonds[index]
                assert bond.split is not None
                bond.split.mended, bond.split = bond.split.size(self.frames), None
                self._changed()

    def _are_twins(self, bond: Bond, frame: Frame) -> bool:
        """Ranks that run one job each, as in a sweep, get equal gradients without reducing any."""
        ranks = {self.slots.ranks[slot] for slot in bond.slots} & frame.step.ranks.keys()
        lives = {(self.first_digests.get(rank), frame.step.ranks[rank].loss) for rank in ranks}
        return len(ranks) > 1 and len(lives) == 1

    def _proves(self, bond: Bond, frame: Frame) -> bool:
        members = list(bond.slots)
        if not (frame.digests[members] != self.history.last[members]).all():
            return False
        marks = frame.marks[members]
        return bool(marks.min() == marks.max() >= REAL) or proofs.counts_as_proof(bond, frame)

    def _split(self, bond: Bond, frame: Frame) -> None:
        present = [slot for slot in bond.slots if frame.present[slot]]
        number, after = frame.step.number, self._compared_at
        # NaNs need not have the same bits, and `non_finite` tells of them.
        if not np.isfinite(frame.norms[present]).any() or self._only_lags(bond, present, frame):
            return
        if bond.lagged_at == after and (self.history.changed_at[present] == NEVER).any():
            number, after = after, after - 1
        ranks = tuple(self.slots.ranks[slot] for slot in bond.slots)
        if ranks in self.parted_unseen:
            after, number = self.parted_unseen[ranks]
        else:
            after = max(after, min(number - 1, self._whole_until.get(ranks, -1)))
        places = (
            (self.slots.ranks[s], s - self.slots.starts[self.slots.ranks[s]]) for s in present
        )
        changes = filter(None, map(self._changed_late.get, places))
        if spans := [(first, last) for logged, first, last in changes if after < logged <= number]:
            after, number = min(first for first, _ in spans) - 1, max(last for _, last in spans)
        classes = classes_of(present, frame.digests)
        copies = copies_of(self.slots, classes, frame.digests, frame.norms, frame.marks)
        bond.split = Split(number, after, bond.basis, bond.tie, copies, frame.step.number)
        self.splits.append(bond.split)
        if bond.basis is Basis.CANDIDATE:
            del self.bonds[bond.slots]
        # Those that are still equal stay bound, so that a second rank's drift is seen too.
        for rest in self._add(Bond(equal, bond.basis, bond.tie) for equal in classes):
            if not rest.is_certain and self._proves(rest, frame):
                rest.basis = Basis.OBSERVED
        self._changed()

    def _only_lags(self, bond: Bond, present: list[int], frame: Frame) -> bool:
        """Where one rank updates a parameter and then broadcasts it, the rest are a step behind."""
        held = [slot for slot in present if self.slots[slot].optimizer is not None]
        if bond.tie or not 0 < len(held) < len(present):
            return False
        updated, waiting = frame.digests[held], frame.digests[sorted({*present} - {*held})]
        if (updated != updated[0]).any() or (waiting != waiting[0]).any():
            return False
        in_sequence = self._compared_at == frame.step.number - 1
        if in_sequence and waiting[0] != self.history.last[held[0]]:
            return False
        bond.lagged_at = frame.step.number if bond.lagged_at is None else bond.lagged_at
        return True


def __getattr__(name):  # TRANSITION
    if name != "TopologyDetector":
        raise AttributeError(name)
    from tracker.detectors.base import TopologyDetector

    return TopologyDetector
