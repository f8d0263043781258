"""The terminal, SQL, the map and the report name the same ranks and steps, and the right ones."""

import html
import json
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.layouts import STEPS, Fault, Job
from tracker.analysis import phrases
from tracker.cli import cli as tracker
from tracker.logs.folder import DataFolder
from tracker.render.report import report
from tracker.runners.probe import events
from tracker.runners.probe.log import Log
from tracker.store import Store
from tracker.store.replica_agreement import State, agreement
from tracker.store.replica_agreement import step_agreement as moment
from tracker.store.series import Scope

SEEDS = range(10, 22)
FATES = ("healthy", "drift", "drift", "mended", "untied", "local_sgd", "joined")


@dataclass(frozen=True)
class Attempt:
    number: int
    start: int  # the job's steps before it
    steps: int
    fate: str
    fault: Fault
    last_faulty: int

    def events(self, job, rank):
        sound, faulty = job.events(rank, Fault()), job.events(rank, self.fault)
        for healthy, struck in zip(sound, faulty, strict=True):
            if type(healthy) is not events.StepEvent:
                yield healthy
            elif (step := healthy.step) <= self.steps:
                event = struck if step <= self.last_faulty else healthy
                event.job_step, event.local_sgd = self.start + step, self.fate == "local_sgd"
                if self.fate == "joined" and step >= self.fault.step and rank == self.fault.rank:
                    event.joins = 1
                yield event

    def blamed(self, job):
        fault = self.fault
        if self.fate == "untied":
            return [r for r, (stage, *_) in enumerate(job.places) if stage in (0, job.pp - 1)]
        if self.fate not in ("drift", "mended"):
            return []
        replicas = job.copies(fault.rank, fault.parameter)
        return {1: [], 2: replicas}.get(len(replicas), [fault.rank])


def generate(seed):
    chance = random.Random(seed)
    job = Job(*(chance.randint(1, most) for most in (3, 2, 2)), declared=chance.random() < 0.5)
    attempts, start = [], 0
    for number in range(chance.randint(1, 3)):
        fate = chance.choice([*FATES[:4], *FATES[4 + (job.pp == 1) :]])
        rank, steps = chance.randrange(len(job.places)), chance.randint(8, STEPS)
        name = chance.choice([name for name in job.names(rank) if name.startswith("block")])
        fault = Fault("replica_desync", rank, chance.randint(2, steps - 3), name)
        if fate == "untied":
            fault = Fault("tied_weight_desync", 0, fault.step, "out.weight")
        last = fault.step + 1 if fate == "mended" else 0 if fate == "healthy" else steps
        attempts.append(Attempt(number, start, steps, fate, fault, last))
        start += chance.randint(4, steps)  # a restart takes some steps again
    return job, attempts


def write(folder, job, attempts):
    supervisor, size = Log(folder.path, events.ProcessEvent(role="supervisor")), len(job.places)
    supervisor.write(events.RunEvent(name=folder.id))
    for attempt in attempts:
        # Weights of its own, as after steps that were not recorded.
        own = Job(job.dp, job.tp, job.pp, job.declared, seed=attempt.number)
        for rank in range(size):
            pid = 5_000_000 + attempt.number * size + rank
            identity = {"attempt": attempt.number, "rank": rank, "world_size": size, "pid": pid}
            log = Log(folder.path, events.ProcessEvent(role="rank", **identity))
            for event in attempt.events(own, rank):
                log.write(event)
            log.close()
    supervisor.write(events.EndedEvent(code=0))
    supervisor.close()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    data = DataFolder(tmp_path_factory.mktemp("runs"))
    for seed in SEEDS:
        write(data.new_run(f"seed{seed}"), *generate(seed))
    store = Store(data)
    store.sync()
    return store, {"TRACKER_DIR": str(data.path)}


def red_cells(states, first):
    return {(int(rank), first + int(cell)) for rank, cell in np.argwhere(states == State.DIFFERS)}


def maps_in(page):
    """By attempt, each map's red cells."""
    found = {}
    chart = r'<h3>Agreement and overflow(?:, attempt (\d+))?</h3><div [^>]*data-figure="([^"]*)"'
    for attempt, figure in re.findall(chart, page):
        cells = json.loads(html.unescape(figure))["data"][0]
        found[int(attempt or 0)] = {
            (int(row.split()[1]), int(text.split()[1].strip(":")))
            for row, texts in zip(cells["y"], cells["text"], strict=True)
            for text in texts
            if text.endswith("differs")
        }
    return found


def test_the_runs_cover_every_fate_in_a_resumed_attempt_and_among_shards():
    runs = [generate(seed) for seed in SEEDS]
    assert {one.fate for _, attempts in runs for one in attempts[1:]} == set(FATES)
    assert {one.fate for job, attempts in runs for one in attempts if job.tp > 1} == set(FATES)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_view_names_the_ranks_and_steps_of_the_fault_and_no_others(store, seed):
    (store, env), (job, attempts), run_id = store, generate(seed), f"seed{seed}"
    faulty = [one for one in attempts if one.blamed(job)]
    onsets = [(one.number, one.start + one.fault.step, one.blamed(job)) for one in faulty]
    red = {
        one.number: {
            (rank, one.start + step)
            for rank in one.blamed(job)
            for step in range(one.fault.step, one.last_faulty + 1)
        }
        for one in attempts
    }

    def said(*arguments):
        return CliRunner().invoke(tracker, [*arguments, run_id], env=env).stdout

    listed = json.loads(said("findings", "--json"))
    assert [(f["attempt"], f["job_step"], f["ranks"]) for f in listed] == onsets
    rows = store.rows("FROM findings WHERE run_id = ? ORDER BY attempt", [run_id])
    assert [(row["attempt"], row["job_step"], row["ranks"]) for row in rows] == onsets

    text, page, run = said("findings"), report(store, run_id), store.assessment(run_id)
    steps = [str(step) for _, step, _ in onsets]
    assert re.findall(r"_desync at step (\d+)", text) == steps
    assert re.findall(r"_desync</b><span>at step (\d+)", page) == steps
    for row, one, (_, step, ranks) in zip(rows, faulty, onsets, strict=True):
        assert row["summary"] in text and row["summary"] in html.unescape(page)
        assert f"at step {step}" in row["summary"]
        assert one.fate == "untied" or phrases.ranks(ranks) in row["summary"].lower()
        size = json.loads(row["evidence"])["details"][0]
        assert size.startswith(f"At step {one.start + one.last_faulty} ")
        assert size in text and size in page

    for one in attempts:
        scope = Scope(run_id, one.number)
        cells = agreement(store, run, scope)
        assert red_cells(cells.states, cells.first) == red[one.number]
        step = one.start + one.fault.step
        clicked = moment(store, run, scope, step)
        assert sorted({r for _, own in clicked.differing for r in own.ranks}) == one.blamed(job)
        assert clicked.is_compared == (len(job.places) > 1 and one.fate in FATES[:5])
    shown = {one.number for one in (*faulty, attempts[-1])}
    assert maps_in(page) == {number: red[number] for number in shown}

    [[gaps]] = [
        row.values()
        for row in store.rows("SELECT not_checked FROM coverage WHERE run_id = ?", [run_id])
    ]
    assert (
        re.findall("Not checked: (.*)", text)
        == re.findall("Not checked: (.*)", said("layout"))
        == gaps
    )
    in_page = re.findall("Not checked: (.*?)</p>", re.sub("</?code>", "`", page))
    assert list(map(html.unescape, in_page)) == gaps
    is_intended = attempts[-1].fate in FATES[5:] and (
        len(job.places) > 1 or attempts[-1].fate == "local_sgd"
    )
    assert bool(gaps) == (is_intended or (job.dp == 1 and len(job.places) > 1))
    assert run.steps == attempts[-1].start + attempts[-1].steps
