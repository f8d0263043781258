"""The steps, the loss and the NaN check of a run that only logs values, or was imported."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import Process
from tracker.runners.probe.events import Event

_MAX_SERIES = 4096
_SPELLED = ("NaN", "Infinity", "-Infinity")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TRAINING = {"train", "training", "tr", "trn", "total", "step", "batch", "iter", "epoch"}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_NO_LOSS = {"scale", "scaler", "weight", "coef", "coeff", "lambda", "std", "var", "time", "best"}


@functools.lru_cache(maxsize=_MAX_SERIES)
def _preference(key: str) -> tuple[bool, int, bool, int, str] | None:
    """The least is the training loss, whatever its writer called it. None for what is no loss."""
    words = [word.lower() for word in _WORD.findall(key)]
    if {"loss", "losses"}.isdisjoint(words) or not _NO_LOSS.isdisjoint(words):
        return None
    others = sum(word not in _TRAINING and word != "loss" for word in words)
    return not _HELD_OUT.isdisjoint(words), others, "epoch" in words, len(words), key


@dataclass
class _Series:
    """One key in one log."""

    process: Process
    key: str
    step: int
    value: float = 0.0
    first_bad: tuple[int, float] | None = None  # a step and its value
    bad_since: tuple[int, float] | None = None  # while no finite value has followed

    def see(self, step: int, value: float) -> None:
        is_latest = step >= self.step
        if is_latest:
            self.step, self.value = step, value
        if not math.isfinite(value):
            self.first_bad = self.first_bad or (step, value)
        if is_latest:
            self.bad_since = None if math.isfinite(value) else self.bad_since or (step, value)


class Logged:
    """Of a whole run, since an import and a driver belong to no attempt."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], _Series] = {}  # losses, and keys that were not finite
        self._reached: dict[Process, int] = {}
        self._low_steps: set[int] = set()

    def see(self, process: Process, event: Event) -> None:
        step, values = event.get("step"), event.get("values")
        if not isinstance(values, dict):
            return
        if isinstance(step, int):
            self._reached[process] = max(step, self._reached.get(process, 0))
            if step in (0, 1):
                self._low_steps.add(step)
        else:
            step = 0
        for key, value in values.items():
            series = self._series.get((process.log, key))
            is_new = series is None and len(self._series) < _MAX_SERIES
            if is_new and (value in _SPELLED or _preference(key)):
                series = self._series[process.log, key] = _Series(process, key, step)
            if series and (isinstance(value, int | float) or value in _SPELLED):
                series.see(step, float(value))

    def reached(self, process: Process) -> int:
        """The last step that it logged, and one more where they count 0, 1, 2."""
        if (last := self._reached.get(process)) is None:
            return 0
        return last + (0 in self._low_steps and (1 in self._low_steps or not last))

    @property
    def steps(self) -> int:
        return max(((one.attempt, self.reached(one)) for one in self._reached), default=(0, 0))[1]

    @property
    def loss_key(self) -> str | None:
        losses = filter(None, (_preference(series.key) for series in self._series.values()))
        return best[-1] if (best := min(losses, default=None)) else None

    @property
    def final_loss(self) -> float | None:
        """The last value, as its writer chose it: the mean over the ranks that logged it."""
        key = self.loss_key
        own = [series for series in self._standing() if series.key == key]
        last = max(((series.process.attempt, series.step) for series in own), default=None)
        values = [one.value for one in own if (one.process.attempt, one.step) == last]
        return sum(values) / len(values) if values else None

    def _standing(self) -> list[_Series]:
        """Without those that a later import of the same source has carried on."""
        ordered = sorted(self._series.values(), key=lambda one: (one.step, one.process.started))
        return list({(s.key, s.process.attempt, s.process.rank): s for s in ordered}.values())

    def findings(self) -> Iterator[Finding]:
        standing, attempts = self._standing(), {one.attempt for one in self._reached} or {0}
        for attempt in sorted(attempts):
            own = [series for series in standing if series.process.attempt == attempt]
            if finding := self._worst(own):
                yield replace(finding, attempt=attempt, superseded=attempt < max(attempts))

    def _worst(self, standing: list[_Series]) -> Finding | None:
        """A loss that stays NaN is an error, and another value only a note."""
        loss = self.loss_key
        bad = [
            (_severity(series, series.key == loss), *onset, series)
            for series in standing
            if (onset := series.bad_since or series.first_bad)
        ]
        if not bad:
            return None
        severity, step, value, first = min(
            bad, key=lambda one: (list(Severity).index(one[0]), one[1], one[3].key)
        )
        alike = (one[3].process.rank for one in bad if (one[1], one[3].key) == (step, first.key))
        ranks = tuple(sorted(rank for rank in alike if rank is not None))
        where = f" on {phrases.ranks(ranks)}" if first.process.world_size > 1 else ""
        outcome = "has not been finite since" if first.bad_since else "was finite again later"
        keys = sorted({series.key for *_, series in bad})
        others = [key for key in keys if key != first.key]
        details = [f"Also not finite: {phrases.listed(others)}."] if others else []
        spelled = "NaN" if math.isnan(value) else "infinite"
        return Finding(
            kind=Kind.NON_FINITE,
            severity=severity,
            summary=f"The logged {first.key} was {spelled}{where} at step {step}, and {outcome}.",
            advice="Look at the learning rate and the data of that step, and for a log, division "
            "or exp where the value is computed.",
            step=step,
            ranks=ranks,
            evidence={"source": "logged", "keys": keys, "details": details},
            key="logged",
            resolved=first.bad_since is None,
            job_step=step,
        )


def _severity(series: _Series, is_the_loss: bool) -> Severity:
    if is_the_loss:
        return Severity.ERROR if series.bad_since else Severity.WARNING
    return Severity.WARNING if series.bad_since and _preference(series.key) else Severity.INFO
