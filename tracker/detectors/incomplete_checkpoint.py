"""The files that are saved after a step must, between them, hold all that was trained."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.checkpoints import (
    MAX_LISTED_SAVES,
    Checkpoint,
    Key,
    PendingSaves,
    RankParameter,
    Save,
    listed_saves,
    not_overwritten,
    saved_names,
)
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.silence import is_silenced
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.steps import CommonTable, describe_parameters, parameter_names
from tracker.analysis.topology.inference import Topology
from tracker.analysis.topology.layout import Layout
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.events import Event, RenamedEvent, SavedEvent

INCOMPLETE_CHECKPOINT = FindingKind(
    "incomplete_checkpoint",
    meaning="A checkpoint lacks parameters that were trained.",
    remedy="Save the whole state dict, and every shard and pipeline stage of it.",
    needs_all="events",
)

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
    "overwritten": "Put the rank into the file's name, or gather the parts and save on one rank.",
    "stage": "Have every pipeline stage save its own part, or gather the parts first.",
    "part": "Nothing is wrong if only this part is wanted.",
}


class IncompleteCheckpoint(TopologyDetector):
    KINDS = (INCOMPLETE_CHECKPOINT,)
    EVENTS = (SavedEvent, RenamedEvent)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._saves = PendingSaves()
        self._layout = Layout(topology)
        self._previous = AlignedStep(-1, {})
        self._tables: set[CommonTable] = set()
        self._optimized: set[Key] = set()  # at any time
        self._last_saved: dict[tuple[int, Key], int] = {}  # digests, by rank and parameter
        self._saved_trained: set[Key] = set()  # by any save
        self._listed: dict[str, list[list[int | str]]] = defaultdict(list)  # by a finding's key
        self._found: dict[str, tuple[Finding, list[RankParameter]]] = {}  # with what is missing

    def see_event(self, process: Process, event: Event) -> None:
        self._saves.see(process, event)

    def see_step(self, step: AlignedStep) -> None:
        self._judge_before(step.number)
        self._previous = step
        tables = {own.table.common for own in step.ranks.values()}
        for table in tables - self._tables:
            trainable = [p for p in table.parameters if p.trainable]
            has_masters = any(
                p.master or (p.optimizer is not None and not p.module) for p in table.parameters
            )
            optimized = (p for p in trainable if p.optimizer is not None or has_masters)
            self._optimized.update((p.model, p.name) for p in optimized)
        self._tables = tables

    def _judge_before(self, end: float) -> None:
        for step, saves in self._saves.take_before(end):
            if any(_may_hold_more(save.event) for save in saves):
                self._resolve(lambda _: True)
            else:
                self._judge(step, sorted(saves, key=lambda save: (save.rank, save.event.path)))

    def _parameters_after(self, step: int) -> Iterator[RankParameter]:
        """Every rank's parameters as they were after a step."""
        tensors, history = self.topology.tensors, self.topology.history
        for rank, own in self._previous.ranks.items():
            digests = own.digests if own.number == step else None
            for position, parameter in enumerate(own.table.parameters):
                if parameter.master or (tensor := tensors.find(rank, parameter)) is None:
                    continue
                has_changed = history.changed_at[tensor] <= step
                digest = None if has_changed else int(history.first[tensor])
                digest = digest if digests is None else int(digests[position])
                is_trained = has_changed and (parameter.model, parameter.name) in self._optimized
                yield RankParameter(rank, parameter, digest, bool(is_trained))

    def _judge(self, step: int, saves: list[Save]) -> None:
        parameters = list(self._parameters_after(step))
        checkpoint = Checkpoint(kept := not_overwritten(saves), parameters)
        unsaved = [] if checkpoint.is_distributed else self._unsaved_shards(parameters, checkpoint)
        lost = {(one.rank, one.key) for one in unsaved}
        present = {(one.rank, one.key) for one in parameters if checkpoint.holds(one)} - lost
        self._resolve(lambda one: (one.rank, one.key) in present)
        for one in parameters:
            if one.digest is not None and (one.rank, one.key) in present:
                self._last_saved[one.rank, one.key] = one.digest
        trained = [one for one in parameters if one.is_trained]
        missing = [one for one in trained if not checkpoint.holds(one) and self._is_wanted(one)]
        unsaved = list(filter(self._is_wanted, unsaved))
        keepers, savers = (sorted({save.rank for save in own}) for own in (kept, saves))
        found = ("shard", unsaved) if unsaved else self._reason(checkpoint, missing, keepers)
        if found and found[0] == "parameters" and self._is_export(checkpoint, parameters, found[1]):
            found = "part", found[1]
        self._saved_trained.update(one.key for one in trained if checkpoint.holds(one))
        if found is None:
            return
        reason, lacking = found
        # Other ranks' threads may finish their files during later steps.
        if checkpoint.is_background and {one.rank for one in lacking}.isdisjoint(keepers):
            return
        overwritten = set(savers) - set(keepers)
        if reason != "part" and overwritten and {one.rank for one in lacking}.isdisjoint(keepers):
            reason = "overwritten"
        count = len({one.key for one in trained})
        finding = self._finding(checkpoint.main, savers, reason, lacking, count)
        listed = [*self._listed[finding.key], *listed_saves(kept)]
        self._listed[finding.key] = listed[-MAX_LISTED_SAVES:]
        if finding.key not in self._found or self._found[finding.key][0].resolved:
            self._found[finding.key] = finding, lacking

    def _is_export(
        self, checkpoint: Checkpoint, parameters: list[RankParameter], missing: list[RankParameter]
    ) -> bool:
        """Of an encoder beside whole checkpoints, or of a generator without its discriminator."""
        optimizers = {one.parameter.optimizer for one in checkpoint.found}
        is_apart = optimizers.isdisjoint(one.parameter.optimizer for one in missing)
        is_kept = all(one.key in self._saved_trained for one in missing)
        is_here = {one.rank for one in missing} >= {checkpoint.main.rank}
        is_part = is_here and (is_apart or (is_kept and not checkpoint.is_for_resuming))
        return is_part and checkpoint.is_one_submodule(parameters)

    def _is_wanted(self, one: RankParameter) -> bool:
        """A save may leave out what an earlier one holds, if it has not changed since."""
        if one.digest is not None and self._last_saved.get((one.rank, one.key)) == one.digest:
            return False
        return not is_silenced(self.attempt.run, INCOMPLETE_CHECKPOINT.name, one.parameter.name)

    def _resolve(self, is_saved: Callable[[RankParameter], bool]) -> None:
        for key, (old, missing) in self._found.items():
            if not old.resolved and all(map(is_saved, missing)):
                summary = f"{old.summary} A later save holds them."
                finding = replace(old, severity=Severity.INFO, summary=summary, resolved=True)
                self._found[key] = finding, missing

    def _reason(
        self, checkpoint: Checkpoint, missing: list[RankParameter], savers: list[int]
    ) -> tuple[str, list[RankParameter]] | None:
        if not missing:
            return None
        if checkpoint.is_empty:
            if _OTHER_STATE.search(checkpoint.main.event.path):
                return None
            return "placeholders" if checkpoint.placeholders else "empty", missing
        # ZeRO 3 keeps small parameters whole, so they have values beside the others' placeholders.
        if hollow := [
            one for one in missing if saved_names(one.parameter) & checkpoint.placeholders
        ]:
            return "placeholders", hollow
        missing = [one for one in missing if not one.parameter.flat]
        if not checkpoint.found or checkpoint.may_hold(missing):
            return None
        own = [one for one in missing if one.parameter.model in checkpoint.models]
        if not checkpoint.is_state_dict:
            return (
                ("parameters" if checkpoint.stands_for_model(own) else "part", own) if own else None
            )
        stages = {rank for saver in savers for rank in self.topology.traffic.pipeline(saver)}
        if own:
            is_elsewhere = stages and {one.rank for one in own}.isdisjoint(savers)
            return "stage" if is_elsewhere else "parameters", own
        if own := [one for one in missing if one.rank in stages and one.rank not in savers]:
            return "stage", own
        # Another model, such as a discriminator, with an optimizer of its own is nothing amiss.
        optimizers = {one.parameter.optimizer for one in checkpoint.found}
        beside = [one for one in missing if one.parameter.optimizer in optimizers]
        modules = [one for one in beside if one.parameter.module]
        layers = {one.parameter.model for one in modules if "." not in one.parameter.name}
        # One layer by itself may be a head for training only. Several are a plain list of them.
        if modules and (checkpoint.is_for_resuming or len(layers) > 1):
            return "parameters", modules
        return ("part", beside) if beside else None

    def _unsaved_shards(
        self, parameters: list[RankParameter], checkpoint: Checkpoint
    ) -> list[RankParameter]:
        """Of parameters of which one rank's shard was saved just as it is."""
        topology, attempt = self.topology, self.attempt
        if len(attempt.ranks) < attempt.world_size or not topology.replicas_should_match:
            return []
        shards: dict[Key, dict[int, RankParameter]] = defaultdict(dict)
        for one in parameters:
            if one.is_trained and one.digest is not None and 0 not in one.parameter.shape:
                shards[one.key][one.rank] = one
        partial = {
            key
            for key, own in shards.items()
            if set(map(checkpoint.has_shard, own.values())) == {True, False}
            and not topology.traffic.connected.isdisjoint(own)
            and not checkpoint.has_gathered(next(iter(own.values())))
        }
        unsaved = []
        for row in self._layout.placements() if partial else ():
            if (key := (row.model, row.parameter)) not in partial:
                continue
            own = shards[key]
            groups = [[rank] for rank in own] if row.role == "shard" else row.groups
            for group in groups if row.role in ("shard", "copy") else ():
                replicas = [own[rank] for rank in group if rank in own]
                if not any(map(checkpoint.has_shard, replicas)):
                    unsaved += replicas
        return unsaved

    def findings(self, now: float) -> Iterator[Finding]:
        if self.attempt.over:
            self._judge_before(math.inf)
        for key, (finding, _) in sorted(self._found.items()):
            if not (key == "part" and finding.resolved):
                yield replace(finding, evidence=finding.evidence | {"saves": self._listed[key]})

    def _finding(
        self, save: Save, savers: list[int], reason: str, missing: list[RankParameter], trained: int
    ) -> Finding:
        parameters = [one.parameter for one in missing]
        names = describe_parameters(parameters, self.topology.tensors.tables.values())
        count = len({one.key for one in missing})
        share = f"all {count}" if count == trained > 1 else f"{count} of the {trained}"
        what = f"lacks {share} trained parameter{'s' * (trained > 1)}: {names}"
        holders = phrases.ranks(one.rank for one in missing)
        explanation = {
            "empty": f"It holds no tensor, so it {what}.",
            "placeholders": f"Its tensors have no values, so it {what}.",
            "shard": f"It holds only one shard of {names}. No rank saved the shard on {holders}.",
            "overwritten": f"The ranks wrote to the same path, so it holds only the part of rank "
            f"{save.rank}. What {holders} had of {names} is lost.",
            "stage": f"It {what}, which are on {holders}.",
        }.get(reason, f"It {what}.")
        return Finding(
            kind=INCOMPLETE_CHECKPOINT.name,
            severity=Severity.INFO if reason == "part" else Severity.WARNING,
            summary=f"{phrases.sentence(phrases.ranks(savers))} saved {save.path} after step "
            f"{phrases.step(save.event.step)}. {explanation}",
            advice=_ADVICE[reason],
            step=save.event.step,
            ranks=tuple(savers),
            parameters=parameter_names(parameters),
            evidence={"path": save.path, "reason": reason},
            key="part" if reason == "part" else "",
        )


def _may_hold_more(save: SavedEvent) -> bool:
    # DeepSpeed's checkpoint of ZeRO 3 has the weights in the optimizer's files, without names.
    is_zero_3 = save.path.endswith(_ZERO_FILE) and any(0 in one.shape for one in save.tensors)
    is_unlisted = not isinstance(save.tensors, list)  # the field is missing, rather than empty
    return save.unread or is_unlisted or is_zero_3
