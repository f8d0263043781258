"""An assessment as it is stored: whole, and as rows for SQL."""

import base64
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Severity
from tracker.store import schema
from tracker.store.connection import Row
from tracker.store.files import short_hash


class AssessmentRows:
    def __init__(self, assessment: Assessment) -> None:
        self.assessment = assessment
        # Placements list every rank for every parameter: too much to copy value by value.
        self._plain = replace(assessment, placements=()).to_json()
        self._placements = [vars(placement) for placement in assessment.placements]
        self._whole = json.dumps(self._plain | {"placements": self._placements}).encode()
        self.hash = short_hash(self._whole)
        self.layout_hash = short_hash(json.dumps(self._placements).encode())

    def rows(self) -> Iterator[tuple[schema.Table, Row]]:
        plain, findings = self._plain, self.assessment.findings
        run = {"run_id": self.assessment.run_id}
        unresolved = [finding.severity for finding in findings if not finding.resolved]
        counts = {
            "errors": unresolved.count(Severity.ERROR),
            "warnings": unresolved.count(Severity.WARNING),
        }
        facts = {key: value for key, value in plain.items() if not isinstance(value, list | tuple)}
        yield schema.RUNS, facts | plain["description"] | counts
        yield schema.COVERAGE, run | plain["coverage"]
        yield (
            schema.ASSESSMENTS,
            run | {"json": base64.b64encode(zlib.compress(self._whole)).decode()},
        )
        for attempt, start in self.assessment.starts:
            yield schema.ATTEMPTS, run | {"attempt": attempt, "start": start}
        for member in plain["members"]:
            yield schema.RANKS, run | member
        for position, finding in enumerate(plain["findings"], 1):
            yield schema.FINDINGS, run | finding | {"position": position}

    def layout_rows(self) -> Iterator[Row]:
        for position, placement in enumerate(self._placements):
            yield {"run_id": self.assessment.run_id, "position": position} | placement


def unpack(stored: bytes) -> Assessment:
    return Assessment.from_json(json.loads(zlib.decompress(stored)))
