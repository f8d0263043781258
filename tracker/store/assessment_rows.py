"""An assessment as it is stored: whole, and as rows for SQL."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator

from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Severity
from tracker.store import schema
from tracker.store.connection import Row
from tracker.store.files import short_hash


class AssessmentRows:
    def __init__(self, assessment: Assessment) -> None:
        self.assessment = assessment
        self._plain = assessment.to_json()
        self._json = json.dumps(self._plain).encode()
        self.hash = short_hash(self._json)
        self.layout_hash = short_hash(
            json.dumps(
                [self._plain[key] for key in ("placements", "wholes", "rank_lists")]
            ).encode()
        )

    def rows(self) -> Iterator[tuple[schema.Table, Row]]:
        plain, run = self._plain, {"run_id": self.assessment.run_id}
        unresolved = Counter(one.severity for one in self.assessment.findings if not one.resolved)
        counts = {"errors": unresolved[Severity.ERROR], "warnings": unresolved[Severity.WARNING]}
        facts = {key: value for key, value in plain.items() if key in schema.RUNS.types}
        yield schema.RUNS, facts | plain["description"] | counts
        yield schema.COVERAGE, run | plain["coverage"]
        packed = base64.b64encode(zlib.compress(self._json)).decode()
        yield schema.ASSESSMENTS, run | {"json": packed}
        data_ranks = dict(self.assessment.data_ranks)
        for attempt, start in self.assessment.starts:
            row = {"attempt": attempt, "start": start, "data_ranks": data_ranks.get(attempt)}
            yield schema.ATTEMPTS, run | row
        for member in plain["members"]:
            yield schema.RANKS, run | member
        for position, finding in enumerate(plain["findings"], 1):
            yield schema.FINDINGS, run | finding | {"position": position}
        for alert in plain["alerts"]:
            yield schema.ALERTS, run | alert

    def layout_rows(self) -> Iterator[tuple[schema.Table, Row]]:
        run = self.assessment
        for table, rows in (schema.LAYOUT, run.placements), (schema.WHOLES, run.wholes):
            for at, row in enumerate(rows):
                yield table, vars(row) | {"run_id": run.run_id, "position": at}


def unpack(stored: bytes) -> Assessment:
    return Assessment.from_json(json.loads(zlib.decompress(stored)))
