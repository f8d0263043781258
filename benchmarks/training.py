"""What recording costs a real job: step time, memory, start and end, and the wait for a finding."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.results import Row
from benchmarks.timing import interleave, noise, seconds
from benchmarks.turns import Job
from benchmarks.workspace import RECORDED, Workspace, environment, output, script, two_ranks
from tracker.analysis.phrases import count, duration
from tracker.store import Store


@dataclass(frozen=True)
class Plan:
    warm: int  # steps that are not timed
    turn: int  # steps in a turn
    rounds: int
    twin: bool  # whether memory allows a second plain job; otherwise one takes both plain turns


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


def step_times(workspace: Workspace, plan: Plan, *job: object) -> StepTimes:
    data, timed = workspace.new_data(), plan.turn * plan.rounds
    name, arguments = str(job[0]), job[1:]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(prefix: list[str], steps: int) -> Job:
            command = [*prefix, *two_ranks(name, *arguments, "--steps", plan.warm + steps)]
            return stack.enter_context(Job(command, environment(data)))

        plain, recorded = start([], timed if plan.twin else 2 * timed), start(RECORDED, timed)
        jobs = {
            "plain": plain,
            "recorded": recorded,
            "again": start([], timed) if plan.twin else plain,
        }
        list(pool.map(lambda job: job.warm_up(plan.warm), set(jobs.values())))
        turns = {name: partial(job.turn, plan.turn) for name, job in jobs.items()}
        times = interleave(turns, plan.rounds)
        recorded.finish()
    store = Store(data)
    store.sync()
    _require_every_checksum(store, plan.warm + timed)
    [run] = store.runs()
    one, again = times["plain"], times["again"]
    return StepTimes(
        (one + again) / 2, times["recorded"], noise(one, again), run.errors + run.warnings
    )


def _require_every_checksum(store: Store, steps: int) -> None:
    checksums, parameters = (len(store.frame(f"FROM {v}")) for v in ("checksums", "parameters"))
    if not parameters or checksums != parameters * (steps + 1):
        raise RuntimeError(f"{checksums} checksums do not cover {parameters} x {steps + 1} steps")


def _fine_tune(workspace: Workspace, model: str, tokens: int, rounds: int) -> StepTimes:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    plan = Plan(warm=8, turn=1, rounds=rounds, twin=False)
    return step_times(workspace, plan, "fine_tune", folder, "--tokens", tokens, "--short-steps", 7)


def gpt2(workspace: Workspace) -> list[Row]:
    times = _fine_tune(workspace, "openai-community/gpt2", tokens=512, rounds=12)
    return [times.row("Step time, GPT-2 small, 512 tokens a rank", 1.02)]


def distilgpt2(workspace: Workspace) -> list[Row]:
    times = _fine_tune(workspace, "distilbert/distilgpt2", tokens=256, rounds=16)
    return [times.row("Step time, distilgpt2, 256 tokens a rank", 1.02)]


def small(workspace: Workspace) -> list[Row]:
    times = step_times(workspace, Plan(warm=64, turn=450, rounds=8, twin=True), "small")
    return [times.row("Step time, a model whose step takes about 10 ms", 1.05)]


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
    times = interleave(turns, rounds=6)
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
