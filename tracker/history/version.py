"""One publication of a run: the record that lists its files."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from tracker.exporters.archive import PART
from tracker.logs.folder import EDITOR, LogFile

FORMAT = 1
RECORDS = "versions"
# A run's logs lie in two archives, so that a rename sends none of the job's logs again.
JOB, EDITS = "job", "edits"

_VERSION = r"[0-9]{8}-[0-9a-f]{8}"
RECORD = re.compile(rf"(?P<run_id>{PART})\.(?P<version>{_VERSION})\.json")

Sizes = dict[str, int]  # of logs, by name. Logs only grow, so this says all that a copy holds.


@dataclass(frozen=True)
class Version:
    run_id: str
    version: str  # the greatest is the run as it stands
    logs: Sizes
    archives: dict[str, str] = field(default_factory=dict)  # by part, a file
    views: dict[str, str] = field(default_factory=dict)  # by name, a file; none without rows

    @classmethod
    def draft(cls, run_id: str, logs: Sizes, newest: str | None) -> Self:
        """Numbered and not timed, since the publishers' clocks need not agree."""
        number = int(newest.partition("-")[0]) + 1 if newest else 1
        return cls(run_id, f"{number:08d}-{secrets.token_hex(4)}", logs)

    def is_complete(self) -> bool:
        """Whether it names all the files that a run needs, and none that is not its run's."""
        own = re.compile(rf"data/{re.escape(self.run_id)}/{_VERSION}/\w+\.(?:parquet|zip)")
        return (
            all(map(own.fullmatch, [*self.archives.values(), *self.views.values()]))
            and {JOB, *map(part_of, self.logs)} <= self.archives.keys()
            and "runs" in self.views
        )

    def file(self, name: str) -> str:
        return f"data/{self.run_id}/{self.version}/{name}"

    def parts_beyond(self, logs: Sizes) -> list[str]:
        """The archives that hold something which `logs` lack, the job's first."""
        parts = {part_of(name) for name, size in self.logs.items() if size > logs.get(name, -1)}
        return [part for part in (JOB, EDITS) if part in parts]

    def is_same_run(self, logs: Sizes) -> bool:
        """People may choose ids, so two runs can have one. Their logs' names are random."""
        return not self.logs.keys().isdisjoint(job_logs(logs))


def record_name(run_id: str, version: str) -> str:
    return f"{RECORDS}/{run_id}.{version}.json"


def part_of(log: str) -> str:
    return EDITS if log.startswith(f"{EDITOR}-") else JOB


def sizes(logs: Iterable[LogFile]) -> Sizes:
    return {log.name: log.size for log in logs}


def job_logs(logs: Sizes) -> Sizes:
    return {name: size for name, size in logs.items() if part_of(name) == JOB}
