"""The options of `tracker run`. Each keeps the name that it has here, wherever it is used."""

import math
import os
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tracker.analysis.alerts import Threshold
from tracker.analysis.findings import Finding, Severity
from tracker.errors import UsageError
from tracker.launch.notifications import TOPICS, parse_topics
from tracker.logs.folder import check_run_id
from tracker.runners.probe import variables
from tracker.runners.probe.events import RunSettings
from tracker.runners.probe.instruments.budget.settings import read_settings

SYSTEM = "system"  # the supervisor's own instrument: CPU, memory and GPU use
STORAGE_VARIABLE = "TRACKER_STORAGE"


@dataclass(frozen=True)
class Rule:
    """One `--on-finding`."""

    kinds: frozenset[str]  # kinds, or a severity, which stands for the graver ones too
    action: str  # "stop", "signal" or "run"
    signal_number: int = 0
    command: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        names, _, response = text.partition("=")
        kinds = frozenset(name.strip() for name in names.split(","))
        action, _, argument = response.partition(":")
        if response != "stop" and not (action in ("signal", "run") and argument.strip()):
            raise UsageError(
                f"--on-finding takes KINDS=stop, KINDS=signal:NAME or KINDS=run:COMMAND, "
                f"not {text!r}."
            )
        if not kinds <= {*Severity}:
            from tracker.detectors.catalogue import KINDS  # slow to import

            _check_names("--on-finding", kinds, "a kind of finding", [*KINDS, *Severity])
        if action != "signal":
            return cls(kinds, action, command=argument)
        name = "SIG" + argument.strip().upper().removeprefix("SIG")
        if name not in signal.Signals.__members__:
            raise UsageError(f"--on-finding: {argument!r} is not a signal, such as USR1.")
        return cls(kinds, action, signal.Signals[name].value)

    def matches(self, finding: Finding) -> bool:
        if any(finding.severity.reaches(level) for level in Severity if level in self.kinds):
            return True
        # A mere suspicion is no reason to end a job, unless it is all that its kind ever raises.
        return finding.kind in self.kinds and (finding.is_alarm or finding.kind == "loss_spike")


@dataclass(frozen=True)
class Options:
    name: str | None = None
    project: str | None = None
    tags: tuple[str, ...] = ()
    run_id: str | None = None
    storage: str | None = None
    hang_timeout: float | None = None
    on_hang: str = "report"
    fail_on: Severity | None = None
    on_finding: tuple[Rule, ...] = ()
    webhook: str | None = None
    notify: tuple[str, ...] = ()
    notify_on: frozenset[str] = frozenset(TOPICS)
    alerts: tuple[str, ...] = ()
    silence: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    shards: tuple[str, ...] = ()
    off: tuple[str, ...] = ()
    module_outputs: bool = False
    # The rest are for callers in Python.
    environment: Mapping[str, str] = field(default_factory=dict)  # more variables for the job
    quiet: bool = False  # no findings or summary on stderr
    max_steps: int | None = None  # end the job once it is past them
    is_automatic: bool = False  # a Python has started the supervisor itself, and may never train
    within: str | None = None  # the key of the supervisor around this task's `srun`

    @classmethod
    def parse(
        cls,
        fail_on: str | None,
        on_finding: tuple[str, ...],
        notify_on: str | None,
        off: tuple[str, ...],
        **plain: Any,
    ) -> Self:
        """From the command line's values, which it checks."""
        options = cls(
            fail_on=Severity(fail_on) if fail_on else None,
            on_finding=tuple(map(Rule.parse, on_finding)),
            notify_on=parse_topics(notify_on),
            off=tuple(_names(",".join(off))),
            **plain,
        )
        if options.run_id is not None:
            check_run_id(options.run_id)
        if options.hang_timeout is not None and not 0 < options.hang_timeout < math.inf:
            raise UsageError("--hang-timeout takes a number of seconds above 0.")
        for text in options.alerts:
            Threshold.parse(text)
        for url in options.destinations():
            from tracker.launch.destinations import destination  # slow to import

            destination(url)
        check_budgets()
        if options.off:
            from tracker.runners.probe.startup import INSTRUMENTS

            known = sorted({SYSTEM, *(instrument.name for instrument in INSTRUMENTS)})
            _check_names("--off", options.off, "an instrument", known)
        return options

    def destinations(self) -> dict[str, frozenset[str]]:
        """Each URL, with what it is told of."""
        webhook = {self.webhook: frozenset({"findings"})} if self.webhook else {}
        return webhook | dict.fromkeys(self.notify, self.notify_on)

    def settings(self) -> RunSettings:
        """What the detectors need to know, now and in a rebuild."""
        return RunSettings(
            hang_timeout=self.hang_timeout,
            on_hang=self.on_hang,
            silence=list(self.silence),
            copies=list(self.copies),
            shards=list(self.shards),
            alerts=list(self.alerts),
        )

    def switched_off(self) -> set[str]:
        return {*_names({**os.environ, **self.environment}.get(variables.OFF, "")), *self.off}

    def variables(self) -> dict[str, str]:
        """This process's environment, with what the probe needs to know of the options."""
        environment = {**os.environ, **self.environment}
        given = {"name": self.name, "project": self.project}
        environment[variables.GIVEN] = ",".join(key for key, value in given.items() if value)
        if self.off:
            environment[variables.OFF] = ",".join(sorted(self.switched_off()))
        if self.shards:
            environment[variables.SHARDS_NAMED] = "1"
        if self.module_outputs:
            environment[variables.MODULE_OUTPUTS] = "1"
        return environment


def check_budgets() -> None:
    """The probe would only warn of a budget that it cannot read."""
    if problems := read_settings()[1]:
        raise UsageError(problems[0])


def _check_names(option: str, given: Iterable[str], what: str, known: list[str]) -> None:
    if wrong := set(given).difference(known):
        raise UsageError(f"{option}: {min(wrong)!r} is not {what}; choose from {', '.join(known)}.")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()
