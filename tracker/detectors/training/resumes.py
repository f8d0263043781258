"""A resume must restore what was saved: weights, optimizer state, learning rate and loss scale."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Table, unpack
from tracker.detectors.base import Detector
from tracker.detectors.training import naming
from tracker.detectors.training.checkpoints import entries
from tracker.runners.probe.events import Event

_MOST_LOADS = 64  # before one update; a large checkpoint is many files
_MOST_RESUMES = 64
_ADVICE = {
    "weights": "Load the state dict into the model that is trained, with strict=True, and mind a "
    "`module.` in front of its keys.",
    "optimizer": "Pass the saved state to optimizer.load_state_dict.",
    "schedule": "Load the scheduler's state dict after the scheduler has been made.",
    "scale": "Pass the saved state to scaler.load_state_dict.",
}
_IF_MEANT = "If a new stage of training is meant, save the weights alone for it."
_NEW_STAGE = "Nothing is wrong if this is a new stage of training, as its other settings suggest."


@dataclass(frozen=True)
class _Lapse:
    what: str
    told: str
    path: str
    # Starting afresh from another run's weights is fine-tuning, and no fault.
    certain: bool = False
    parameters: tuple[str, ...] = ()


class Resumes(Detector):
    EVENTS = ("saved", "loaded", "renamed", "resumed", "step")

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._loads: dict[int, deque[Event]] = defaultdict(lambda: deque(maxlen=_MOST_LOADS))
        self._scales: dict[int, Event] = {}  # by rank, the load whose scale its next step must have
        self._first_rates: dict[int | None, float | None] = {}
        self._lapses: dict[int, dict[int, list[_Lapse]]] = defaultdict(dict)  # by step and rank
        self._new_stages: set[tuple[int, int]] = set()  # steps and ranks
        self._whole: set[int] = set()  # steps before which some rank restored everything
        self._savers: dict[int | None, Table] = {}  # by rank, its table at its last save

    def see_event(self, process: Process, event: Event) -> None:
        rank, kind = process.rank, event["type"]
        if kind == "step":
            self._first_rates.setdefault(rank, event.get("lr"))
            if rank in self._scales and rank is not None:
                self._note(event["step"], rank, list(_lost_scale(self._scales.pop(rank), event)))
        elif kind == "renamed":
            if event["path"] in self.attempt.run.saved:
                self.attempt.run.saved.add(event["to"])
        elif kind == "saved":
            self._savers[rank] = process.table
            # A framework saves the optimizer unasked, so taking the weights alone is no lapse.
            if not event.get("automatic"):
                self.attempt.run.saved.add(event["path"])
        elif kind == "loaded" and rank is not None:
            self._loads[rank].append(event)
        elif rank is not None and (loads := list(self._loads.pop(rank, ()))):
            self._note(event["step"], rank, self._judge(rank, loads, event, process.table))

    def _note(self, step: int, rank: int, lapses: list[_Lapse]) -> None:
        steps = [known for known, ranks in self._lapses.items() if rank in ranks]
        if lapses and len(steps) < _MOST_RESUMES:
            self._lapses[step].setdefault(rank, []).extend(lapses)

    def _judge(self, rank: int, loads: list[Event], now: Event, table: Table) -> list[_Lapse]:
        digests = unpack(now["digests"], "<u8").tolist()
        if len(digests) != len(table.parameters):
            return []
        restored: set[int] = set()
        missed, source = {}, None
        judged = _in_training(table, now["optimizer"])
        for load in loads:
            for entry in entries(load, table.parameters):
                positions = [position for position in entry.positions if position in judged]
                if equal := {p for p in positions if digests[p] == entry.digest}:
                    restored, source = restored | equal, load
                elif positions:
                    missed[positions[0]] = load
        if source is not None:
            if source.get("scales"):
                self._scales[rank] = source
            first_rate = self._first_rates.get(rank)
            lapses = [*_lost_state(source, now, first_rate)]
            if _starts_afresh(now) and (
                _has_other_rate(source, now, first_rate) or self._trains_others(rank, table, now)
            ):
                self._new_stages.add((now["step"], rank))
            if not lapses and source.get("optimizers"):
                self._whole.add(now["step"])
            # A new head on pretrained weights is no resume.
            missed = {
                p: load for p, load in missed.items() if load is source and "optimizers" in load
            }
        else:
            lapses = []
            missed = {} if now.get("elsewhere") else missed
        if lost := [table.parameters[p] for p in missed if p not in restored]:
            load = next(iter(missed.values()))
            told = f"{naming.listed(lost, [table])} did not get the saved values"
            certain = source is None and (load["step"] == 0 or now.get("filled", False))
            if certain or source is not None:
                lapses.insert(0, _Lapse("weights", told, load["path"], certain, naming.names(lost)))
        return lapses

    def _trains_others(self, rank: int, table: Table, now: Event) -> bool:
        """Whether it trains other parameters than any optimizer did before, as after unfreezing."""
        attempts = self.attempt.run.attempts.values()
        earlier = [one.ranks.get(rank) for one in attempts if one.number < self.attempt.number]
        tables = [self._savers.get(rank), *(process.table for process in earlier if process)]
        before = [names for one in tables if one for names in _trained(one).values()]
        return bool(before) and _trained(table).get(now["optimizer"]) not in before

    def findings(self, now: float) -> Iterator[Finding]:
        """The first step's lapses, and the first that are alarms if those are not."""
        told = set()
        for step, ranks in sorted(self._lapses.items()):
            finding = self._finding(step, ranks)
            if finding.is_alarm not in told:
                told.add(finding.is_alarm)
                yield finding

    def _finding(self, step: int, ranks: dict[int, list[_Lapse]]) -> Finding:
        found = (lapse for _, own in sorted(ranks.items(), reverse=True) for lapse in own)
        lapses = list({lapse.what: lapse for lapse in found}.values())
        path = lapses[0].path
        is_new_stage = all((step, rank) in self._new_stages for rank in ranks)
        is_certain = any(lapse.certain for lapse in lapses)
        # Ranks that restore different things are at fault wherever the checkpoint came from.
        is_certain |= len(ranks) < len(self.attempt.ranks) and step in self._whole
        is_resume = is_certain or (path in self.attempt.run.saved and not is_new_stage)
        advice = [_ADVICE[lapse.what] for lapse in lapses]
        if is_new_stage and not is_resume:
            advice = [_NEW_STAGE, "To resume instead:", *advice]
        elif not is_certain:
            advice.append(_IF_MEANT)
        return Finding(
            kind=Kind.STALE_CHECKPOINT,
            severity=Severity.WARNING if is_resume else Severity.INFO,
            summary=f"{phrases.sentence(phrases.ranks(ranks))} loaded {path} before step "
            f"{phrases.step(step)}, but {phrases.listed([lapse.told for lapse in lapses], 4)}.",
            advice=" ".join(advice),
            step=step,
            ranks=tuple(sorted(ranks)),
            parameters=tuple(name for lapse in lapses for name in lapse.parameters),
            evidence={"path": path, "not_restored": [lapse.what for lapse in lapses]},
            key=f"resume {step}",
        )


def _in_training(table: Table, optimizer: int) -> set[int]:
    """The matrices of the optimizer's models. Vectors often start equal without being restored."""
    models = {p.model for p in table.parameters if p.optimizer == optimizer and p.module}
    return {
        position
        for position, parameter in enumerate(table.parameters)
        if len(parameter.shape) > 1 and (parameter.model in models or not models)
    }


def _trained(table: Table) -> dict[int, set[str]]:
    """By optimizer."""
    trained: dict[int, set[str]] = defaultdict(set)
    for parameter in table.parameters:
        if parameter.optimizer is not None and parameter.trainable:
            trained[parameter.optimizer].add(parameter.name)
    return trained


def _starts_afresh(now: Event) -> bool:
    return not now["states"] and not any(now.get("schedulers", ()))


def _has_other_rate(load: Event, now: Event, first_rate: float | None) -> bool:
    """A script that resumes builds the optimizer that it had. A new stage builds another."""
    saved, rate = load.get("optimizers", ()), now.get("initial_lr") or now.get("lr")
    if not saved or not rate or now.get("lr") == first_rate != 0:
        return False
    if all("initial_lr" in one for one in saved):
        return not any(math.isclose(rate, one["initial_lr"]) for one in saved)
    # A rate that is set by hand may have moved on a little, or begun its decay again.
    return all(rate <= one.get("lr", 0) / 2 for one in saved)


def _lost_state(load: Event, now: Event, first_rate: float | None) -> Iterator[_Lapse]:
    saved, path = load.get("optimizers", ()), load["path"]
    if saved and all(one["states"] for one in saved) and not now["states"]:
        yield _Lapse("optimizer", "the optimizer's state started empty", path)
    epochs, epochs_now = load.get("schedulers"), now.get("schedulers")
    rates, rate = [one["lr"] for one in saved if "lr" in one], now.get("lr") or 0.0
    rate_differs = bool(rates and rate) and not any(math.isclose(rate, old) for old in rates)
    if epochs and epochs_now and max(epochs_now) < min(epochs):
        told = f"the schedule started at {max(epochs_now)} instead of {min(epochs)}"
        yield _Lapse("schedule", told, path, certain=bool(now["states"]))
    elif rate_differs and (rate == first_rate or _began_anew(saved, rate, epochs_now)):
        told = f"the learning rate was {rate:g} instead of {rates[0]:g}"
        yield _Lapse("schedule", told, path)


def _began_anew(saved: list[Event], rate: float, epochs: list[int] | None) -> bool:
    """A script may choose another rate. Its first one again, or a new schedule, is no choice."""
    return epochs == [0] or any(one.get("initial_lr") == rate for one in saved)


def _lost_scale(load: Event, step: Event) -> Iterator[_Lapse]:
    if "scale" in step and step["scale"] not in load["scales"]:
        told = f"the loss scale was {float(step['scale']):g} instead of {load['scales'][0]:g}"
        yield _Lapse("scale", told, load["path"])
