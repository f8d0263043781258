"""What the user asks of one run."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tracker.analysis.findings import Finding, Kind, Severity
from tracker.errors import UsageError
from tracker.runners.probe import variables

SYSTEM = "system"  # the supervisor's own instrument: CPU, memory and GPU use
STORAGE_VARIABLE = "TRACKER_STORAGE"
WEBHOOK_VARIABLE = "TRACKER_WEBHOOK"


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
        if unknown := kinds - {*Kind, *Severity}:
            raise UsageError(
                f"--on-finding: {min(unknown)!r} is no kind of finding; choose from "
                f"{', '.join([*Kind, *Severity])}."
            )
        if action == "signal":
            return cls(kinds, action, signal_number=_signal_number(argument))
        return cls(kinds, action, command=argument)

    def matches(self, finding: Finding) -> bool:
        levels = (level for level in Severity if level in self.kinds)
        if any(map(finding.severity.reaches, levels)):
            return True
        # A mere suspicion is no reason to end a job, unless it is all that its kind ever raises.
        return finding.kind in self.kinds and (finding.is_alarm or finding.kind is Kind.LOSS_SPIKE)


def _signal_number(name: str) -> int:
    try:
        return int(signal.Signals["SIG" + name.strip().upper().removeprefix("SIG")])
    except KeyError:
        raise UsageError(f"--on-finding: {name!r} is no signal's name, as USR1 is.") from None


@dataclass(frozen=True)
class Options:
    name: str | None = None
    project: str | None = None
    tags: tuple[str, ...] = ()
    hang_timeout: float | None = None
    on_hang: str = "report"
    fail_on: Severity | None = None
    silence: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    shards: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    webhook: str | None = None
    off: tuple[str, ...] = ()
    module_outputs: bool = False
    run_id: str | None = None
    storage: str | None = None
    # For callers in Python: more variables for the job, and no findings or summary on stderr.
    environment: Mapping[str, str] = field(default_factory=dict)
    quiet: bool = False
    most_steps: int | None = None  # `tracker doctor` ends the job once it is past them
    # A Python has started the supervisor for itself, and may turn out not to train.
    is_unasked: bool = False
    within: str | None = None  # the key of the supervisor around this task's `srun`

    def settings(self) -> dict[str, Any]:
        """What the detectors need to know, now and in a rebuild."""
        limit = {} if self.hang_timeout is None else {"hang_timeout": self.hang_timeout}
        lists = {"silence": self.silence, "copies": self.copies, "shards": self.shards}
        return {**limit, "on_hang": self.on_hang, **lists}

    def switched_off(self, inherited: Mapping[str, str]) -> set[str]:
        named = {**inherited, **self.environment}.get(variables.OFF, "")
        return {*named.replace(",", " ").split(), *self.off}

    def job_environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        environment = {**inherited, **self.environment}
        # What the command line gave, `tracker.init` leaves as it is.
        given = {"name": self.name, "project": self.project}
        environment["TRACKER_GIVEN"] = ",".join(key for key, value in given.items() if value)
        if self.off:
            environment[variables.OFF] = ",".join(sorted(self.switched_off(inherited)))
        if self.module_outputs:
            environment["TRACKER_MODULE_OUTPUTS"] = "1"
        return environment
