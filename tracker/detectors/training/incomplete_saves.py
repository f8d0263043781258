"""The files that are saved after a step must, between them, hold all that was trained."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology, TopologyDetector
from tracker.analysis.topology.layout import Layout
from tracker.detectors.training import naming
from tracker.detectors.training.saves import Held, Saves
from tracker.monitor.silence import is_silenced
from tracker.runners.probe.events import Event

Key = tuple[str, str]  # a model and a name

# A disabled gradient scaler's state, for one, is rightly empty.
_OTHER_STATE = re.compile(r"(scaler|sched|optim|rng|random|sampler)[^/]*$", re.IGNORECASE)
_ZERO_FILE = "_model_states.pt"
_MEANT = "If it is meant, use --silence incomplete_checkpoint."
_ADVICE = {
    "empty": "Save the state dict of the model that is trained. It has only the layers that are "
    "attributes or in an nn.ModuleList or nn.ModuleDict; check any filter on its keys too.",
    "placeholders": "The parameters are partitioned over the ranks. Gather them before the save.",
    "parameters": f"Add them to what is saved, or they cannot be restored. {_MEANT}",
    "shard": "Gather the shards before the save, or have every rank save its own, as "
    "torch.distributed.checkpoint does.",
    "stage": "Have every pipeline stage save its own part, or gather the parts first.",
    "part": "Nothing is wrong if only this part is wanted.",
}


@dataclass(frozen=True)
class _Lack:
    step: int
    path: str
    ranks: tuple[int, ...]  # that saved
    reason: str
    missing: list[Held]
    trained: int
    is_mended: bool = False


class IncompleteSaves(TopologyDetector):
    EVENTS = ("saved", "renamed")

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._waiting: dict[int, list[tuple[int, Event]]] = defaultdict(list)  # by step
        self._renamed: dict[tuple[int, str], str] = {}
        self._layout = Layout(topology)
        self._previous = AlignedStep(-1, {})
        self._tables: set[object] = set()
        self._optimized: set[Key] = set()  # at any time
        self._safe: dict[tuple[int, Key], int] = {}  # by rank, the digest that was last saved
        self._lacks: dict[bool, _Lack] = {}  # by whether it is an alarm

    def see_event(self, process: Process, event: Event) -> None:
        if process.rank is None or not event["step"]:
            return
        if event["type"] == "saved":
            self._waiting[event["step"]].append((process.rank, event))
        elif event["step"] in self._waiting:
            self._renamed[event["step"], event["path"]] = event["to"]

    def see_step(self, step: AlignedStep) -> None:
        if self._waiting:
            self._judge_before(step.number)
        self._previous = step
        if (tables := {own.table for own in step.ranks.values()}) != self._tables:
            for table in tables - self._tables:
                trainable = [p for p in table.parameters if p.trainable]
                has_masters = any(p.optimizer is not None and not p.module for p in trainable)
                self._optimized.update(
                    (p.model, p.name) for p in trainable if p.optimizer is not None or has_masters
                )
            self._tables = set(tables)

    def _judge_before(self, end: float) -> None:
        for step in sorted(step for step in self._waiting if step < end):
            events = sorted(self._waiting.pop(step), key=lambda one: (one[0], one[1]["path"]))
            if not any(_may_hold_more(event) for _, event in events):
                self._judge(step, events)
            else:
                self._mend(lambda held: True)
        self._renamed = {key: to for key, to in self._renamed.items() if key[0] in self._waiting}

    def _held(self, step: int) -> Iterator[Held]:
        """Every rank's parameters as they were after a step."""
        slots, history = self.topology.slots, self.topology.history
        for rank, own in self._previous.ranks.items():
            digests = own.digests if own.number == step else None
            for position, parameter in enumerate(own.table.parameters):
                if (slot := slots.find(rank, parameter)) is None:
                    continue
                has_changed = history.changed_at[slot] <= step
                digest = None if has_changed else int(history.first[slot])
                digest = digest if digests is None else int(digests[position])
                is_trained = has_changed and (parameter.model, parameter.name) in self._optimized
                yield Held(rank, parameter, digest, bool(is_trained))

    def _judge(self, step: int, events: list[tuple[int, Event]]) -> None:
        held = list(self._held(step))
        saves = Saves([event for _, event in events], held)
        unsaved = self._unsaved_shards(held, saves) if not saves.is_distributed else []
        lost = {(one.rank, one.key) for one in unsaved}
        present = {(one.rank, one.key) for one in held if saves.holds(one)} - lost
        self._mend(lambda one: (one.rank, one.key) in present)
        for one in held:
            if one.digest is not None and (one.rank, one.key) in present:
                self._safe[one.rank, one.key] = one.digest
        trained = [one for one in held if one.is_trained]
        missing = [one for one in trained if not saves.holds(one) and self._is_wanted(one)]
        savers = tuple(sorted({rank for rank, _ in events}))
        unsaved = list(filter(self._is_wanted, unsaved))
        found = ("shard", unsaved) if unsaved else self._reason(saves, missing, savers)
        if found is None:
            return
        path = self._renamed.get((step, saves.path), saves.path)
        lack = _Lack(step, path, savers, *found, len({one.key for one in trained}))
        known = self._lacks.get(lack.reason != "part")
        if known is None or known.is_mended:
            self._lacks[lack.reason != "part"] = lack

    def _is_wanted(self, one: Held) -> bool:
        """A save may leave out what an earlier one holds, if it has not changed since."""
        if one.digest is not None and self._safe.get((one.rank, one.key)) == one.digest:
            return False
        return not is_silenced(self.attempt.run, Kind.INCOMPLETE_CHECKPOINT, one.parameter.name)

    def _mend(self, is_saved: Callable[[Held], bool]) -> None:
        for is_alarm, lack in self._lacks.items():
            if all(map(is_saved, lack.missing)):
                self._lacks[is_alarm] = replace(lack, is_mended=True)

    def _reason(
        self, saves: Saves, missing: list[Held], savers: tuple[int, ...]
    ) -> tuple[str, list[Held]] | None:
        if not missing:
            return None
        if saves.is_empty:
            if _OTHER_STATE.search(saves.path):
                return None
            return "placeholders" if saves.has_placeholders else "empty", missing
        missing = [one for one in missing if not one.parameter.flat]
        if not saves.found or saves.may_hold(missing):
            return None
        if not saves.is_state_dict:
            own = [one for one in missing if one.parameter.model in saves.models]
            return ("part", own) if own else None
        stages = {rank for saver in savers for rank in self.topology.traffic.pipeline(saver)}
        if own := [one for one in missing if one.parameter.model in saves.models]:
            is_elsewhere = stages and {one.rank for one in own}.isdisjoint(savers)
            return "stage" if is_elsewhere else "parameters", own
        if own := [one for one in missing if one.rank in stages and one.rank not in savers]:
            return "stage", own
        # Another model, such as a discriminator, with an optimizer of its own is nothing amiss.
        optimizers = {one.parameter.optimizer for one in saves.found}
        beside = [one for one in missing if one.parameter.optimizer in optimizers]
        modules = [one for one in beside if one.parameter.module]
        layers = {one.parameter.model for one in modules if "." not in one.parameter.name}
        # One layer by itself may be a head for training only. Several are a plain list of them.
        if modules and (saves.is_for_resuming or len(layers) > 1):
            return "parameters", modules
        return ("part", beside) if beside else None

    def _unsaved_shards(self, held: list[Held], saves: Saves) -> list[Held]:
        """Of parameters of which one rank's part was saved just as it is."""
        topology, attempt = self.topology, self.attempt
        if len(attempt.ranks) < attempt.world_size or not topology.intentions.copies_agree:
            return []
        parts: dict[Key, dict[int, Held]] = defaultdict(dict)
        for one in held:
            if one.is_trained and one.digest is not None and 0 not in one.parameter.shape:
                parts[one.key][one.rank] = one
        partial = {
            key
            for key, own in parts.items()
            if {one.digest in saves.digests for one in own.values()} == {True, False}
            and not topology.traffic.connected.isdisjoint(own)
            and not saves.is_gathered(next(iter(own.values())))
        }
        unsaved = []
        for row in self._layout.placements() if partial else ():
            if (key := (row.model, row.parameter)) not in partial:
                continue
            own = parts[key]
            groups = [[rank] for rank in own] if row.role == "shard" else row.groups
            for group in groups if row.role in ("shard", "copy") else ():
                copies = [own[rank] for rank in group if rank in own]
                if not any(one.digest in saves.digests for one in copies):
                    unsaved += copies
        return unsaved

    def findings(self, now: float) -> Iterator[Finding]:
        if self.attempt.over:
            self._judge_before(math.inf)
        for is_alarm, lack in sorted(self._lacks.items(), reverse=True):
            if is_alarm or not lack.is_mended:
                yield self._finding(lack)

    def _finding(self, lack: _Lack) -> Finding:
        parameters = [one.parameter for one in lack.missing]
        names = naming.listed(parameters, self.topology.slots.tables.values())
        count, trained = len({one.key for one in lack.missing}), lack.trained
        share = f"all {count}" if count == trained > 1 else f"{count} of the {trained}"
        what = f"lacks {share} trained parameter{'s' * (trained > 1)}: {names}"
        holders = phrases.ranks(one.rank for one in lack.missing)
        told = {
            "empty": f"It holds no tensor, so it {what}.",
            "placeholders": f"Its tensors have no values, so it {what}.",
            "shard": f"It holds only a part of {names}. No rank saved the part on {holders}.",
            "stage": f"It {what}, which are on {holders}.",
        }.get(lack.reason, f"It {what}.")
        is_fault = lack.reason != "part" and not lack.is_mended
        return Finding(
            kind=Kind.INCOMPLETE_CHECKPOINT,
            severity=Severity.WARNING if is_fault else Severity.INFO,
            summary=f"{phrases.sentence(phrases.ranks(lack.ranks))} saved {lack.path} after step "
            f"{phrases.step(lack.step)}. {told}" + " A later save holds them." * lack.is_mended,
            advice=_ADVICE[lack.reason],
            step=lack.step,
            ranks=lack.ranks,
            parameters=naming.names(parameters),
            evidence={"path": lack.path, "reason": lack.reason},
            key="part" if lack.reason == "part" else "",
            resolved=lack.is_mended,
        )


def _may_hold_more(save: Event) -> bool:
    if save.get("unread") or not isinstance(save.get("tensors"), list):
        return True
    # DeepSpeed's checkpoint of ZeRO 3 has the weights in the optimizer's files, without names.
    has_placeholders = any(0 in shape for _, shape, *_ in save["tensors"])
    return has_placeholders and save["path"].endswith(_ZERO_FILE)
