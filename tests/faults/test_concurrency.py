"""Sixteen runs record into one data folder while others read it."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from playwright.sync_api import expect

from tests.support import browser
from tests.support.forked import EAGER, Forked
from tests.support.supervised import eventually
from tests.support.witness import ROWS, Account, rows_by_run, witnessed_job
from tracker.store.files import StoreFiles

RUNS = 16
STEPS_A_TURN = 20
CONSTANTS = EAGER | {"tracker.store.segments.TABLE_LIMIT": 500}


class ConcurrentRuns:
    """Its jobs all wait for the test before each turn, so all are alive at once."""

    def __init__(self, data, turns, distributed):
        self.data, self.folder, self.turns = data, data.path.parent, turns
        gates = {turn * STEPS_A_TURN + 1: f"turn-{turn}" for turn in range(turns + 1)}
        plan = {"attempts": [{"steps": turns * STEPS_A_TURN + 1}], "gates": gates}
        self.runs = {}
        for number in range(RUNS):
            name = f"run-{number}"
            job = witnessed_job(self.folder / name, ranks=2 * (number < distributed), **plan)
            self.runs[name] = Forked(data, "run", "--name", name, "--", *job, constants=CONSTANTS)

    def close(self):
        for run in self.runs.values():
            if run.is_running():
                run.end()

    def take_turn(self, turn):
        def has_arrived(name):
            assert self.runs[name].is_running(), self.runs[name].wait().stderr
            return any(row[2] == (turn + 1) * STEPS_A_TURN for row in self.account(name).done)

        (self.folder / f"turn-{turn}").touch()
        eventually(lambda: all(map(has_arrived, self.runs)))

    def finish(self):
        (self.folder / f"turn-{self.turns}").touch()
        for name, run in self.runs.items():
            assert run.wait().code == 0, run.stderr
            assert "does not affect the job" not in run.stderr, run.stderr
            self.account(name).check_output(run.stdout)

    def account(self, name):
        return Account.read(self.folder / name)

    def ask(self, query):
        command = Forked(self.data, "sql", "--format", "json", query, constants=CONSTANTS).wait()
        assert (command.code, command.stderr) == (0, "")
        return command.stdout

    def read_with_tracker(self):
        """An answer holds all that was done before the question, and nothing twice."""
        before = {name: self.account(name) for name in self.runs}
        query = (
            f"SELECT rows.* REPLACE (name AS run_id) FROM ({ROWS}) rows JOIN runs USING (run_id)"
        )
        stored = rows_by_run(self.ask(query))
        for name, account in before.items():
            Account(self.account(name).begun, account.done).check(stored[name])

    def read_with_duckdb(self):
        with duckdb.connect(StoreFiles.serving(self.data).link, read_only=True) as connection:
            doubled = f"SELECT *, count(*) FROM ({ROWS}) GROUP BY ALL HAVING count(*) > 1"
            assert connection.execute(doubled).fetchall() == []

    def statuses(self):
        return [row["status"] for row in json.loads(self.ask("SELECT status FROM runs"))]


@contextlib.contextmanager
def reading(reads, pause):
    """Each is done over and over in a thread of its own, and once more at the end."""

    def repeat(read):
        while not done.wait(pause):
            read()
        read()

    done = threading.Event()
    with ThreadPoolExecutor(len(reads)) as pool:
        readers = [pool.submit(repeat, read) for read in reads]
        try:
            yield
        finally:
            done.set()
    for reader in readers:
        reader.result()


def test_sixteen_runs_and_their_readers_meet_no_lock_and_lose_nothing(data):
    with contextlib.closing(ConcurrentRuns(data, turns=2, distributed=0)) as jobs:
        with ThreadPoolExecutor() as pool:
            # While the supervisors race to create the store.
            readers = [pool.submit(jobs.read_with_tracker) for _ in range(2)]
            jobs.take_turn(0)
            assert jobs.statuses() == ["running"] * RUNS
            readers += [pool.submit(jobs.read_with_tracker), pool.submit(jobs.read_with_duckdb)]
            jobs.take_turn(1)
            jobs.finish()
        for reader in readers:
            reader.result()
        jobs.read_with_tracker()
        assert jobs.statuses() == ["finished"] * RUNS


@pytest.mark.heavy
def test_a_dashboard_follows_sixteen_runs_among_other_readers(data, cli):
    command = [sys.executable, "-m", "tracker", "dashboard", "--port", "0"]
    with (
        browser.serving(command, env=cli.env) as address,
        browser.chromium() as chromium,
        browser.Tab(chromium, address) as tab,
        contextlib.closing(ConcurrentRuns(data, turns=4, distributed=2)) as jobs,
    ):
        jobs.take_turn(0)
        assert jobs.statuses() == ["running"] * RUNS
        statuses = tab.open().locator("tbody .pill")
        reads = [jobs.read_with_tracker, jobs.read_with_tracker, jobs.read_with_duckdb]
        with reading(reads, pause=1.0):
            for turn in range(1, jobs.turns):
                jobs.take_turn(turn)
                tab.open()
                expect(statuses.filter(has_text="running")).to_have_count(RUNS)
            jobs.finish()
            expect(statuses.filter(has_text="finished")).to_have_count(RUNS)
    assert jobs.statuses() == ["finished"] * RUNS
