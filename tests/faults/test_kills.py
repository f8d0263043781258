"""`kill -9` at random. TRACKER_TEST_KILLS and TRACKER_TEST_SEED set the long form."""

import json
import os
import signal
from collections import Counter
from random import Random

import duckdb
import pytest

from tests.support.forked import EAGER, Forked
from tests.support.fuses import Fuse
from tests.support.revisions import later_tracker
from tests.support.supervised import eventually
from tests.support.witness import ROWS, Account, rows_by_run, witnessed_job
from tests.support.writing import NAMES, WrittenRun
from tracker.logs.folder import DataFolder
from tracker.store.files import StoreFiles

KILLS = int(os.environ.get("TRACKER_TEST_KILLS", 200))
SEED = int(os.environ.get("TRACKER_TEST_SEED", 0))
KILLS_IN_A_FOLDER = 25
KILLED = -signal.SIGKILL

# For each phase, the most calls, operations on files and CPU seconds that a fuse waits for.
STORE_PHASES = {
    "updating the store": (0, 12, 0.1),
    "loading rows": (4, 1, 0.005),
    "sealing": (3, 3, 0.005),
    "committing": (0, 10, 0.05),
    "publishing": (0, 8, 0.002),
}
SUPERVISOR_PHASES = STORE_PHASES | {
    "launching": (0, 2, 0.02),
    "writing its log": (5, 0, 0.0),
    "detecting": (1, 2, 0.005),
    "concluding": (0, 4, 0.005),
}
COMPRESSION_PHASES = {"compressing": (1, 7, 0.001)}
MIGRATION_PHASES = {
    "running revisions": (0, 0, 0.05),
    "updating the store": (0, 6, 0.05),
    "publishing": (0, 6, 0.0),
}
IMPORT_PHASES = {"importing a file": (0, 10, 0.005)}


class KillScenario:
    """One data folder, the kills that it goes through, and what it must hold after them."""

    def __init__(self, folder, random, tally):
        folder.mkdir(exist_ok=True)
        self.folder, self.data = folder, DataFolder(folder / "data")
        self.random, self.tally = random, tally
        self.accounts, self.statuses = {}, {}
        self.revisions, self.version = [], {}
        self.growing = WrittenRun(self.data)
        self.accounts[self.growing.id] = Account()
        self.table = Account()
        self.is_checked = False

    def tracker(self, *arguments, fuse=None):
        sealing = fuse and (fuse.phase == "sealing" or self.random.random() < 0.2)
        limit = {"tracker.store.segments.TABLE_LIMIT": 0} if sealing else {}
        constants = EAGER | self.version | limit
        self.is_checked = False
        return Forked(self.data, *arguments, constants=constants, fuse=fuse).wait()

    def answer(self, *arguments):
        command = self.tracker(*arguments)
        assert (command.code, command.stderr) == (0, "")
        return command.stdout

    def fuse(self, phases):
        phase = self.random.choice(list(phases))
        calls, operations, seconds = phases[phase]
        seconds *= self.random.choice([0, self.random.random()])
        return Fuse(
            phase, self.random.randint(0, calls), self.random.randint(0, operations), seconds
        )

    def count(self, target, command):
        """It is no kill if the work was over before the fuse had burnt down."""
        assert command.code in (0, KILLED), command.stderr
        assert "does not affect the job" not in command.stderr, command.stderr
        phases = command.phases_cut_short()
        if command.code == KILLED and (phases or target == "supervisor"):
            self.tally.targets[target] += 1
            self.tally.phases.update(phases)

    def run(self, status, fuse=None, **plan):
        record, before = self.folder / f"record-{len(self.statuses)}", set(self.data.runs())
        command = self.tracker("run", "--", *witnessed_job(record, **plan), fuse=fuse)
        account = Account.read(record)
        account.check_output(command.stdout)
        if status == "finished" and account.begun:
            last = max(row[2] for row in account.done if row[0] == "line")
            assert last >= plan["attempts"][-1]["steps"], command.stderr
        for run in set(self.data.runs()) - before:
            self.accounts[run.id] = account
            self.statuses[run.id] = status if account.begun else "lost"
        return command

    def kill_ranks(self, kills):
        """Each time the job starts again. Its supervisor dies too, alone or at last with all."""
        random = self.random
        attempts = [
            {"rank": random.randrange(2), "steps": random.randint(1, 20)}
            | {"cpu_seconds": random.uniform(0, 0.005)}
            for _ in range(kills)
        ]
        attempts.append({"steps": 10})
        if is_lost := random.random() < 0.3:
            attempts[-1]["all"] = random.randint(1, 9)
        else:
            survived = [attempt for attempt in attempts if attempt["steps"] > 2]
            attempt = random.choice(survived[len(survived) // 2 :])
            attempt["supervisor"] = random.randint(1, attempt["steps"] - 2)
        command = self.run("lost" if is_lost else "finished", ranks=2, attempts=attempts)
        assert command.code == KILLED, command.stderr
        self.tally.targets.update(rank=kills, supervisor=1)

    def kill_supervisor(self, fuse):
        steps = self.random.randint(1, 60)
        self.count("supervisor", self.run("finished", fuse, ranks=0, attempts=[{"steps": steps}]))

    def kill_whole_job(self):
        attempt = {"steps": 60, "all": self.random.randint(1, 60)}
        assert self.run("lost", ranks=0, attempts=[attempt]).code == KILLED
        self.tally.targets["supervisor"] += 1

    def kill_importer(self, fuse, command=("runs",)):
        for _ in range(self.random.randint(1, 20)):
            step, account = self.growing.step().steps, self.accounts[self.growing.id]
            for rank in range(2):
                account.add("step", rank, step, 1 / step)
                account.add("checksums", rank, step, len(NAMES))
        self.count("importer", self.tracker(*command, fuse=fuse))

    def kill_import_of_a_file(self, fuse):
        for _ in range(self.random.randint(2, 50)):
            self.table.add("metric", 0, len(self.table.done), self.random.random())
        lines = [f"{step},{value!r}\n" for _, _, step, value in self.table.done]
        (self.folder / "table.csv").write_text("".join(["step,value\n", *lines]))
        self.count("importer", self.tracker("import", "table.csv", fuse=fuse))
        [run] = json.loads(self.answer("import", "--json", "table.csv"))
        self.accounts[run["id"]], self.statuses[run["id"]] = self.table, "finished"

    def kill_migration(self, fuse):
        if not self.is_checked:
            self.check()
        # Applied twice, or only in part, a revision leaves a store that fails the next check.
        self.revisions.append(f"ALTER TABLE internal.steps ADD c{len(self.revisions)} DOUBLE")
        self.version = later_tracker(self.folder / "migrations", self.revisions)
        self.count("migration", self.tracker("runs", fuse=fuse))

    def check(self):
        # First as the kill has left it, before anything could mend it.
        if (link := StoreFiles.serving(self.data).link).is_symlink():
            with duckdb.connect(link, read_only=True) as connection:
                connection.execute(f"SELECT count(*) FROM ({ROWS})").fetchall()
        stored = rows_by_run(self.answer("sql", "--format", "json", ROWS))
        assert stored.keys() <= self.accounts.keys()
        for run_id, account in self.accounts.items():
            account.check(stored[run_id])
        self.is_checked = True

    def conclude(self):
        def statuses():
            query = "SELECT run_id, status FROM runs"
            rows = json.loads(self.answer("sql", "--format", "json", query))
            found = {row["run_id"]: row["status"] for row in rows}
            return found if "running" not in found.values() else None

        self.growing.end()
        self.statuses[self.growing.id] = "finished"
        self.check()
        found = eventually(statuses)
        # A supervisor that died before its first event leaves no run.
        silent = {run.id for run in self.data.runs() if not any(log.size for log in run.logs())}
        assert found == {run: status for run, status in self.statuses.items() if run not in silent}
        columns = json.loads(self.answer("sql", "--format", "json", "DESCRIBE internal.steps"))
        added = [row["column_name"] for row in columns if row["column_name"][1:].isdigit()]
        assert added == [f"c{number}" for number in range(len(self.revisions))]

    def kill_at_random(self):
        random, fuse = self.random, self.fuse
        kills = {
            lambda: self.kill_supervisor(fuse(SUPERVISOR_PHASES)): 4,
            lambda: self.kill_supervisor(fuse(COMPRESSION_PHASES)): 2,
            self.kill_whole_job: 0.5,
            lambda: self.kill_importer(fuse(STORE_PHASES)): 4.5,
            lambda: self.kill_importer(fuse(STORE_PHASES), ["rebuild"]): 1,
            lambda: self.kill_import_of_a_file(fuse(IMPORT_PHASES)): 1.5,
            lambda: self.kill_migration(fuse(MIGRATION_PHASES)): 4.5,
        }
        random.choices(list(kills), list(kills.values()))[0]()
        # Otherwise the next kill lands on what this one has left.
        if random.random() < 0.4:
            self.check()


class Tally:
    def __init__(self):
        self.targets, self.phases = Counter(), Counter()

    def __str__(self):
        def listed(counts):
            return ", ".join(f"{name} {count}" for name, count in counts.most_common())

        return f"{self.targets.total()} kills: {listed(self.targets)}\nwhile: {listed(self.phases)}"


@pytest.fixture
def scenario(tmp_path):
    return KillScenario(tmp_path, Random(0), Tally())


def test_a_killed_supervisor_import_or_migration_loses_and_doubles_nothing(scenario):
    scenario.kill_whole_job()
    scenario.kill_importer(Fuse("sealing", call=1, operations=2))
    scenario.kill_supervisor(Fuse("compressing", operations=5))
    scenario.kill_migration(Fuse("committing"))
    scenario.kill_migration(Fuse("publishing", operations=3))
    scenario.kill_import_of_a_file(Fuse("importing a file", operations=4))
    scenario.conclude()
    assert scenario.tally.targets == {"supervisor": 2, "importer": 2, "migration": 2}


def test_a_supervisor_that_is_killed_before_its_first_event_leaves_no_run_in_progress(scenario):
    scenario.kill_supervisor(Fuse("writing its log"))
    assert scenario.tally.targets == {"supervisor": 1}
    listed = json.loads(scenario.answer("sql", "--format", "json", "SELECT run_id FROM runs"))
    assert listed == [{"run_id": scenario.growing.id}]


@pytest.mark.heavy
@pytest.mark.timeout(900 + 30 * KILLS)
def test_hundreds_of_kills_at_random_lose_and_double_nothing(tmp_path):
    tally = Tally()
    try:
        for first in range(0, KILLS, KILLS_IN_A_FOLDER):
            scenario = KillScenario(tmp_path / str(first), Random(f"{SEED} {first}"), tally)
            last = min(KILLS, first + KILLS_IN_A_FOLDER)
            scenario.kill_ranks((last - first) // 4)
            while tally.targets.total() < last:
                scenario.kill_at_random()
            scenario.conclude()
    finally:
        print(f"seed {SEED}, {tally}")
