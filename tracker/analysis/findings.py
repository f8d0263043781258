"""What tracker tells the user: a fault, where it began, and what to do."""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from tracker.runners.probe.log import spell_non_finite


class Kind(StrEnum):  # TRANSITION
    REPLICA_DESYNC = "replica_desync"
    TIED_WEIGHT_DESYNC = "tied_weight_desync"
    OVERFLOW_DISAGREEMENT = "overflow_disagreement"
    HANG = "hang"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    NON_FINITE = "non_finite"
    FROZEN_PARAMETERS = "frozen_parameters"
    STALE_CHECKPOINT = "stale_checkpoint"
    DUPLICATE_DATA = "duplicate_data"
    HYPERPARAMETER_DESYNC = "hyperparameter_desync"
    STALE_GRADIENTS = "stale_gradients"
    STRAGGLER = "straggler"
    CRASH = "crash"
    STRATEGY_DIVERGENCE = "strategy_divergence"
    LOSS_SPIKE = "loss_spike"
    EMPTY_LOSS = "empty_loss"
    INCOMPLETE_CHECKPOINT = "incomplete_checkpoint"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    def reaches(self, level: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) <= order.index(level)


@dataclass(frozen=True)
class Finding:
    kind: str  # the name of a `FindingKind`, which its detector declares
    severity: Severity
    summary: str
    advice: str
    step: int | None = None
    ranks: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    # Plain JSON values. Under "details", lines that are shown below the summary.
    evidence: dict[str, Any] = field(default_factory=dict)
    # Tells findings of one kind apart within an attempt. It stays the same as a finding grows.
    key: str = ""
    resolved: bool = False
    # The analysis fills in the rest.
    attempt: int = 0
    job_step: int | None = None  # `step` as people read it
    superseded: bool = False  # the job has been started again since
    caused_by: str | None = None

    def __post_init__(self) -> None:  # TRANSITION
        object.__setattr__(self, "kind", Kind._value2member_map_.get(self.kind, self.kind))

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.attempt}/{self.kind}/{self.key}".encode()).hexdigest()[:8]

    @property
    def is_alarm(self) -> bool:
        return self.severity is not Severity.INFO

    def to_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = spell_non_finite({"id": self.id, **vars(self)})
        return plain

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        fields = {name: value for name, value in data.items() if name != "id"}
        fields.update(severity=Severity(data["severity"]))
        fields.update(ranks=tuple(data["ranks"]), parameters=tuple(data["parameters"]))
        return cls(**fields)
