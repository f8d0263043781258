"""Judges what the GPU check has recorded, and writes it as a table."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..probe.events import Event, HeartbeatEvent, InstrumentFailedEvent, StallEvent, StepEvent

RESULTS = "gpu-check.json"
TIMED = ("gpt2", "lora")
ON_TWO_RANKS = ("drift", "hang")
FAULT_STEP = 7  # as in `jobs`, which needs torch
MIN_SPEED, MAX_STEP_TIME = 0.85, 1.01
OK, FAILED, MISSED, UNJUDGED = "ok", "FAILED", "missed", "not judged"

Findings = Callable[[Path], Sequence[Any]]  # the alarms of a run's folder

# The slowest are last, so that a slow machine loses the fewest.
_TITLES = {
    "kernel": "Kernel against the host's values",
    "workers": "Forked DataLoader workers",
    "graphs": "CUDA graphs",
    "overflow": "fp16 overflow",
    "drift": "Drift, two NCCL ranks",
    "hang": "Hang, two NCCL ranks",
    "gpt2": "Step time, GPT-2 small",
    "lora": "Step time, LoRA",
    "compile": "torch.compile",
}
CHECKS = tuple(_TITLES)
_EVENTS = {
    kind.TYPE: kind for kind in (StepEvent, InstrumentFailedEvent, StallEvent, HeartbeatEvent)
}
_FAULTS = {"drift": "replica_desync", "hang": "hang"}


class Row(NamedTuple):
    title: str
    verdict: str
    detail: str


def rows(folder: Path, findings: Findings | None) -> list[Row]:
    """Without `findings`, which needs all of tracker, drifts and hangs are not judged."""
    results = json.loads((folder / RESULTS).read_text())
    done = (name for name in CHECKS if name in results)
    return [row for name in done for row in _rows(name, results[name], folder, findings)]


def text(folder: Path, found: Sequence[Row]) -> str:
    machine = json.loads((folder / RESULTS).read_text())["machine"]
    lines = [("CHECK", "RESULT", "DETAIL"), *found]
    width = max(len(line[0]) for line in lines)
    table = [f"{title:{width}}  {verdict:10}  {detail}" for title, verdict, detail in lines]
    return "\n".join([f"{machine['device']}, torch {machine['torch']}", *table])


def _rows(name: str, result: dict[str, Any], folder: Path, judge: Findings | None) -> Iterator[Row]:
    title, run = _TITLES[name], folder / "runs" / name
    failed = next((one for one in (result, *result.get("plain", ())) if "problem" in one), None)
    if problem := failed["problem"] if failed else _fault_in_logs(run, result):
        yield Row(title, FAILED, problem)
    elif name == "kernel":
        yield Row(title, OK, "checksums and sketches agree")
        for dtype, (own, summed) in result["bytes_per_s"].items():
            detail = f"{own / summed:.2f}× tensor.sum(): {own / 1e9:.0f} GB/s; target {MIN_SPEED}×"
            verdict = OK if own >= MIN_SPEED * summed else MISSED
            yield Row(f"Checksum speed, {dtype}", verdict, detail)
    elif name in ON_TWO_RANKS:
        yield Row(title, *_fault_found(name, run, judge))
    elif judge and (alarms := judge(run)):
        yield Row(title, FAILED, f"false alarm: {alarms[0].summary}")
    elif name in TIMED:
        yield Row(title, *_step_time(result))
    else:
        yield Row(title, OK, f"{result['steps']} steps recorded, each with the job's own loss")


def read_log(log: Path) -> list[Event]:
    """The events that the check looks at. tracker's own decoder needs more than torch."""
    lines = map(json.loads, log.read_text().split("\n")[:-1])  # a kill may have torn the last
    return [_EVENTS[kind](**line) for line in lines if (kind := line.pop("type")) in _EVENTS]


def _fault_in_logs(run: Path, result: dict[str, Any]) -> str | None:
    for log in run.glob("rank-*.jsonl"):
        events = read_log(log)
        for event in events:
            if isinstance(event, InstrumentFailedEvent):
                return f"the {event.instrument} instrument failed: {event.reason}"
        steps = [event for event in events if isinstance(event, StepEvent)]
        if len(steps) != result.get("steps", len(steps)):
            return f"{len(steps)} of {result['steps']} steps were recorded"
        for step, loss in zip(steps, result.get("losses", ()), strict=False):
            if step.loss is None or not math.isclose(float(step.loss), loss, rel_tol=1e-5):
                return f"step {step.step} has the loss {step.loss}, for {loss}"
        overflows = [step.step for step in steps if step.overflow]
        if overflows != result.get("overflows", []):
            return f"overflows were recorded at steps {overflows}, for {result.get('overflows')}"
    return "nothing was recorded" if "steps" in result and not any(run.glob("rank-*")) else None


def _fault_found(name: str, run: Path, judge: Findings | None) -> tuple[str, str]:
    if judge is None:
        return UNJUDGED, "recorded; `tracker doctor --gpu-logs` judges it"
    alarms = judge(run)
    wanted = (one for one in alarms if (one.kind, one.step) == (_FAULTS[name], FAULT_STEP))
    if found := next((one for one in wanted if 1 in one.ranks), None):
        return OK, found.summary
    return FAILED, f"not found at step {FAULT_STEP}" + "".join(f"; {a.summary}" for a in alarms[:1])


def _step_time(result: dict[str, Any]) -> tuple[str, str]:
    plain = [one["seconds"] for one in result["plain"]]
    ratio, noise = result["seconds"] / fmean(plain), max(plain) / min(plain) - 1
    waits = result["waits"] - max(one["waits"] for one in result["plain"])
    detail = (
        f"{ratio:.3f}× of {fmean(plain) * 1e3:.1f} ms, noise {noise:.1%}; target {MAX_STEP_TIME}×; "
        f"{max(waits, 0):g} host waits added a step"
    )
    return FAILED if waits > 0 else OK if ratio <= MAX_STEP_TIME else MISSED, detail
