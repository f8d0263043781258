"""What recording costs a real job: step time, memory, start and end, and the wait for a finding."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from benchmarks.results import Row
from benchmarks.timing import interleave, noise, seconds
from benchmarks.turns import Job
from benchmarks.workspace import RECORDED, Workspace, environment, output, script, two_ranks
from tracker.analysis.phrases import count, duration
from tracker.store import Store


@dataclass(frozen=True)
class Plan:
    turn: int  # steps in a turn
    rounds: int
    twin: bool  # a second plain job gives the noise; otherwise odd and even turns of the one do
    with_ends: bool = False  # whether the job's start and end count too

    @property
    def steps(self) -> int:
        return self.turn * self.rounds


@dataclass(frozen=True)
class StepTimes:
    plain: float
    recorded: float
    noise: str
    alarms: int

    def row(self, what: str, limit: float) -> Row:
        ratio = self.recorded / self.plain
        measured = f"{ratio:.3f}× ({self.recorded * 1e3:,.1f} ms), {count(self.alarms, 'alarm')}"
        beside = f"{self.plain * 1e3:,.1f} ms without tracker, {self.noise}"
        return Row(what, measured, beside, f"≤ {limit}×", ratio <= limit and not self.alarms)


def step_times(workspace: Workspace, plan: Plan, name: str, *arguments: object) -> StepTimes:
    """The mean over every step of a two-rank job, which prints `step 0` before its first."""
    data, command = workspace.new_data(), two_ranks(name, *arguments, "--steps", plan.steps)
    commands = {"plain": command, "recorded": [*RECORDED, *command]}
    commands |= {"again": command} if plan.twin else {}
    jobs: dict[str, Job] = {}
    turns: dict[str, list[float]] = {key: [] for key in commands}
    ends = dict.fromkeys(commands, 0.0)
    with ExitStack() as stack:

        def take_turn(key: str) -> float:
            if key not in jobs:
                jobs[key] = stack.enter_context(Job(commands[key], environment(data)))
                ends[key] = jobs[key].start()
            turns[key].append(jobs[key].turn(plan.turn))
            if len(turns[key]) == plan.rounds:
                ends[key] += jobs[key].finish()
            return turns[key][-1]

        times = interleave({key: partial(take_turn, key) for key in commands}, plan.rounds)
    if plan.with_ends:
        times = {key: own + ends[key] / plan.steps for key, own in times.items()}
    store = Store(data)
    store.sync()
    _require_every_checksum(store, plan.steps)
    [run] = store.runs()
    one, again = times["plain"], times.get("again", times["plain"])
    later = turns["plain"][1:]  # the first holds the job's own slow start
    spread = noise(one, again) if plan.twin else noise(fmean(later[::2]), fmean(later[1::2]))
    return StepTimes((one + again) / 2, times["recorded"], spread, run.errors + run.warnings)


def _require_every_checksum(store: Store, steps: int) -> None:
    checksums, parameters = (len(store.frame(f"FROM {v}")) for v in ("checksums", "parameters"))
    if not parameters or checksums != parameters * (steps + 1):
        raise RuntimeError(f"{checksums} checksums do not cover {parameters} x {steps + 1} steps")


def small(workspace: Workspace) -> list[Row]:
    plan = Plan(turn=250, rounds=8, twin=True)
    what = f"A step of about 10 ms, over all {plan.steps:,} of a job"
    return [step_times(workspace, plan, "small").row(what, 1.03)]


def memory(workspace: Workspace) -> list[Row]:
    def peak(prefix: list[str], width: int) -> float:
        job = script("linear", "--width", width, "--steps", 10)
        return int(output([*prefix, sys.executable, *job], environment(workspace.new_data()))) / 1e6

    extra = [peak(RECORDED, width) - peak([], width) for width in (8, 8192)]
    measured = f"{extra[0]:.0f} MB with a tiny model, {extra[1]:.0f} MB with 540 MB of weights"
    met = max(extra) <= 50
    return [Row("Extra memory in a rank", measured, "peak without tracker", "≤ 50 MB", met)]


def start_and_end(workspace: Workspace) -> list[Row]:
    job = [sys.executable, *script("linear", "--width", 8, "--steps", 10)]
    env = environment(workspace.new_data())
    output([*RECORDED, *job], env)  # the first run in a data folder also creates the store
    commands = {"plain": job, "recorded": [*RECORDED, *job], "again": job}
    turns = {name: partial(seconds, partial(output, line, env)) for name, line in commands.items()}
    times = interleave(turns, rounds=4)
    plain = (times["plain"] + times["again"]) / 2
    added = times["recorded"] - plain
    beside = f"a job of {plain:.1f} s, {noise(times['plain'], times['again'])}"
    return [
        Row("Time added to a job's start and end", f"{added:.2f} s", beside, "≤ 1 s", added <= 1)
    ]


def latency(workspace: Workspace) -> list[Row]:
    command = [*RECORDED, *two_ranks("small", "--steps", 3000, "--flip", 200)]
    with Job(command, environment(workspace.new_data())) as job:
        job.line_with("step 199\n")
        began = time.perf_counter()
        job.line_with("replica_desync")
        waited = time.perf_counter() - began
    return [Row("From a fault to its finding, live", duration(waited), "", "≤ 2 s", waited <= 2)]
