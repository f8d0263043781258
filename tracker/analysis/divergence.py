"""Who differs from their replicas, in what and when: the part of a finding that the map draws."""

from dataclasses import dataclass, replace
from typing import Self

from tracker.analysis.findings import Finding


@dataclass(frozen=True)
class Divergence:
    """An entry of a finding's `differing`. Its steps are counted as the finding's `step` is."""

    ranks: list[int]
    model: str
    parameters: list[str]
    first_step: int
    last_step: int | None  # None while it lasts

    def covers(self, step: int) -> bool:
        return self.first_step <= step and (self.last_step is None or step <= self.last_step)

    def joined(self, later: Self) -> Self:
        names = list(dict.fromkeys(self.parameters + later.parameters))
        return replace(later, parameters=names, first_step=min(self.first_step, later.first_step))


def divergences(finding: Finding) -> list[Divergence]:
    return [Divergence(**entry) for entry in finding.evidence.get("differing", ())]
