"""What `tracker runs`, `show`, `findings` and `layout` print, as text and as JSON."""

import functools
import json
import shlex
from collections.abc import Callable, Iterable
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Member, Placement
from tracker.analysis.majority import group_by
from tracker.render import terminal
from tracker.runners.probe.flatten import flatten
from tracker.store import RunRow
from tracker.store.formats import plain
from tracker.store.lineage import Lineage, Load
from tracker.store.run_list import RunEntry

_RUN_COLUMNS = "ID, NAME, PROJECT, STATUS, STARTED (UTC), RANKS, STEPS, LOSS, FINDINGS, TAGS"


def runs_text(runs: Iterable[RunEntry | RunRow]) -> str:
    return terminal.table(_RUN_COLUMNS.split(", "), map(_run_cells, runs))


def runs_json(runs: Iterable[RunRow]) -> str:
    return terminal.json_text([plain(vars(run)) for run in runs])


def _run_cells(run: RunEntry | RunRow) -> tuple[object, ...]:
    return (
        run.id,
        run.name,
        run.project,
        run.status,
        run.started_at and run.started_at.isoformat(" ")[:16],
        run.world_size,
        run.steps,
        run.final_loss,
        _alarms_text(run.errors, run.warnings),
        ", ".join(run.tags),
    )


@functools.cache
def _alarms_text(errors: int, warnings: int) -> str:
    counts = ((errors, "error"), (warnings, "warning"))
    return ", ".join(phrases.count(number, noun) for number, noun in counts if number)


def findings_text(run: Assessment) -> str:
    findings = [terminal.finding_text(finding, run.members) for finding in run.findings]
    return "\n\n".join([*findings, terminal.summary_text(run)])


def findings_json(run: Assessment) -> str:
    return terminal.json_text([finding.to_json() for finding in run.findings])


def show_text(row: RunRow, run: Assessment, metrics: dict[str, float], lineage: Lineage) -> str:
    sections = {
        "Run": _facts(row, run),
        "Attempts": _steps_by_attempt(run),
        "Checkpoints that it loaded": _loads(
            lineage.loaded, lambda one: one.path + one.source_text
        ),
        "Runs that loaded its checkpoints": _loads(
            lineage.loaded_by,
            lambda one: f"{one.name} ({one.run_id}) loaded step {one.source_step}",
        ),
        "Config": row.config,
        "Summary": row.summary,
        "Last metrics": metrics,
        "Provenance": run.description.provenance,
    }
    return "\n\n".join(
        [
            terminal.summary_text(run),
            *(_section(title, values) for title, values in sections.items() if values),
            *(terminal.finding_text(finding, run.members) for finding in run.findings),
            *map(terminal.alert_text, run.alerts),
        ]
    )


def show_json(row: RunRow, run: Assessment, metrics: dict[str, float], lineage: Lineage) -> str:
    document = vars(row) | {
        "exit_code": run.exit_code,
        "attempts": run.attempts,
        "command": run.description.command,
        "provenance": run.description.provenance,
        "metrics": metrics,
        "loaded": list(map(vars, lineage.loaded)),
        "loaded_by": list(map(vars, lineage.loaded_by)),
        "coverage": vars(run.coverage),
        "ranks": [vars(member) for member in run.members],
        "findings": [finding.to_json() for finding in run.findings],
        "alerts": list(map(vars, run.alerts)),
    }
    return terminal.json_text(plain(document))


def _section(title: str, values: dict[str, Any]) -> str:
    rows = [
        (key, value if isinstance(value, str | float) else json.dumps(value, ensure_ascii=False))
        for key, value in flatten(values)
    ]
    return "\n  ".join([click.style(title, bold=True), *terminal.aligned(rows)])


def _loads(loads: list[Load], text: Callable[[Load], str]) -> dict[str, str]:
    by_time = group_by(loads, lambda load: load.when_text)
    return {when: phrases.listed(list(map(text, own))) for when, own in by_time.items()}


def _facts(row: RunRow, run: Assessment) -> dict[str, Any]:
    started, ended = row.started_at, row.ended_at
    facts = {
        "project": row.project,
        "group": row.group,
        "tags": ", ".join(row.tags),
        "notes": row.notes,
        "archived": "yes" if row.archived else None,
        "command": shlex.join(run.description.command),
        "started": started and f"{started:%Y-%m-%d %H:%M:%S} UTC",
        "took": started and ended and phrases.duration((ended - started).total_seconds()),
        "exit code": run.exit_code,
        "attempts": run.attempts if run.attempts > 1 else None,
        "ranks": _rank_progress([one for one in run.members if one.attempt == run.attempts - 1]),
        "inference processes": sum(one.inference and one.rank is None for one in run.members)
        or None,
        "hosts": phrases.listed(sorted({member.host for member in run.members}), 8),
    }
    return {name: value for name, value in facts.items() if value not in (None, "")}


def _rank_progress(members: list[Member]) -> str | None:
    """The step that each rank that trains has reached, in a job of several."""
    steps = {
        one.rank: one.job_step for one in members if one.rank is not None and not one.inference
    }
    inference = [one.rank for one in members if one.rank is not None and one.inference]
    reached, count = group_by(steps, steps.__getitem__), len(steps) + len(inference)
    if count < 2 or not any(reached):
        return None
    if len(reached) == 1 and not inference:
        return f"{count}, of {phrases.count(next(iter(reached)), 'step')} each"
    texts = [f"{phrases.ranks(own)} at step {step}" for step, own in reached.items()]
    rest = f"; inference only on {phrases.ranks(inference)}" if inference else ""
    return f"{count}: {phrases.listed(texts)}{rest}"


def _steps_by_attempt(run: Assessment) -> dict[str, str]:
    texts = {}
    for attempt, start in run.starts if run.attempts > 1 else ():
        ends = [one.job_step for one in run.members if one.attempt == attempt and one.steps]
        texts[str(attempt)] = f"steps {start + 1} to {max(ends)}" if ends else "no step"
    return texts if any(member.steps for member in run.members) else {}


def layout_text(run: Assessment) -> str:
    lines = [f"Layout: {phrases.printable(run.layout)}"]
    if rows := [
        (p.model, p.parameter, p.role, _groups(p.groups), p.reason) for p in _last_placements(run)
    ]:
        lines.append(terminal.table(("MODEL", "PARAMETER", "ROLE", "EQUAL ON RANKS", "WHY"), rows))
    return "\n".join([*lines, *terminal.coverage_lines(run)])


def layout_json(run: Assessment) -> str:
    parameters = list(map(vars, _last_placements(run)))
    return terminal.json_text(
        {"layout": run.layout, "coverage": vars(run.coverage), "parameters": parameters}
    )


def _last_placements(run: Assessment) -> list[Placement]:
    """Of the last attempt that has any, since a job may restart and take no step."""
    last = max((row.attempt for row in run.placements), default=0)
    return [row for row in run.placements if row.attempt == last]


def _groups(groups: list[list[int]]) -> str:
    return phrases.listed([f"[{phrases.spans(ranks, 4)}]" for ranks in groups], 4)
