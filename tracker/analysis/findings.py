"""What tracker tells the user: a fault, where it began, and what to do."""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from tracker.runners.probe.log import spell_non_finite


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    @property
    def order(self) -> int:
        """0 for the most severe."""
        return list(Severity).index(self)

    def reaches(self, level: "Severity") -> bool:
        return self.order <= level.order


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
    # The monitor fills in the rest.
    attempt: int = 0
    job_step: int | None = None  # `step` as people read it
    superseded: bool = False  # the job has been started again since
    caused_by: str | None = None

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.attempt}/{self.kind}/{self.key}".encode()).hexdigest()[:8]

    @property
    def awaits_detail(self) -> bool:
        """It was found at a thinned step, and the next whole one will say more."""
        return bool(self.evidence.get("awaits_detail"))

    @property
    def is_alarm(self) -> bool:
        return self.severity is not Severity.INFO

    def to_json(self) -> dict[str, Any]:
        return spell_non_finite({"id": self.id, **vars(self)})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        import msgspec  # not at the top: `tracker runs` would load it for nothing

        return msgspec.convert(data, cls)


@dataclass(frozen=True)
class Divergence:
    """Which ranks differ from their replicas, in what and when: an entry of `differing`.

    Its steps are counted as the finding's `step` is.
    """

    ranks: list[int]
    model: str
    parameters: list[str]
    first_step: int
    last_step: int | None  # None while it lasts

    def joined(self, later: Self) -> Self:
        names = list(dict.fromkeys(self.parameters + later.parameters))
        return replace(later, parameters=names, first_step=min(self.first_step, later.first_step))


def divergences(finding: Finding) -> list[Divergence]:
    return [Divergence(**entry) for entry in finding.evidence.get("differing", ())]
