"""Sets what the store holds against what jobs wrote down for themselves."""

import json
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.support.command_line import ROOT

ROWS = """
SELECT run_id, 'step' AS kind, rank, step, loss AS value FROM steps
UNION ALL SELECT run_id, 'metric', coalesce(rank, 0), step, value FROM metrics
UNION ALL SELECT run_id, 'checksums', rank, step, count(*) FROM checksums WHERE step > 0
    GROUP BY run_id, attempt, rank, step
"""


def witnessed_job(record, **plan):
    script = ROOT / "tests" / "faults" / "jobs" / "witnessed.py"
    return [sys.executable, script, record, json.dumps(plan)]


@dataclass
class Account:
    """Rows of kind, rank, step and value. One that was begun and not done may be stored or not."""

    begun: Counter = field(default_factory=Counter)
    done: Counter = field(default_factory=Counter)

    @classmethod
    def read(cls, record):
        account = cls()
        for line in record.read_text().splitlines() if record.exists() else ():
            # A kill can tear a write at the end of a page, and another rank may then write on.
            if line.endswith("]"):
                state, *row = json.loads(line[line.rfind("[") :])
                getattr(account, state)[tuple(row)] += 1
        return account

    def add(self, *row):
        self.begun[row] += 1
        self.done[row] += 1

    def check(self, found, kinds=("step", "checksums", "metric")):
        done = Counter({row: count for row, count in self.done.items() if row[0] in kinds})
        assert not done - found, f"lost: {list(done - found)[:5]}"
        assert not found - self.begun, f"doubled or invented: {list(found - self.begun)[:5]}"

    def check_output(self, stdout):
        self.check(Counter(tuple(json.loads(line)) for line in stdout.splitlines()), ["line"])


def rows_by_run(answer):
    """From the JSON answer to ROWS."""
    runs = defaultdict(Counter)
    for row in json.loads(answer):
        runs[row["run_id"]][row["kind"], row["rank"], row["step"], row["value"]] += 1
    return runs
