"""`tracker show`: everything about one run."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Member
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import RunRow, Store
from tracker.store.formats import plain


@click.command("show")
@click.argument("reference", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def command(reference: str, as_json: bool) -> None:
    """Show a run's description, config, last metrics, coverage and findings."""
    store = Store(DataFolder.from_environment())
    run_id = store.resolve(reference).id
    assessment, row, metrics = (
        store.assessment(run_id),
        store.run(run_id),
        store.last_metrics(run_id),
    )
    if as_json:
        click.echo(terminal.json_text(plain(_document(row, assessment, metrics))))
        return
    click.echo(terminal.summary_text(assessment))
    sections = {
        "Run": _facts(row, assessment),
        "Attempts": _attempts(assessment),
        "Config": row.config,
        "Summary": row.summary,
        "Last metrics": metrics,
        "Provenance": assessment.description.provenance,
    }
    for title, values in sections.items():
        if values:
            lines = terminal.table(("", ""), _flattened(values)).split("\n")[1:]
            click.echo("\n  ".join([f"\n{click.style(title, bold=True)}", *lines]))
    for finding in assessment.findings:
        click.echo(f"\n{terminal.finding_text(finding, assessment.members)}")


def _document(row: RunRow, run: Assessment, metrics: dict[str, float]) -> dict[str, Any]:
    return vars(row) | {
        "exit_code": run.exit_code,
        "attempts": run.attempts,
        "command": run.description.command,
        "provenance": run.description.provenance,
        "metrics": metrics,
        "coverage": vars(run.coverage),
        "ranks": [vars(member) for member in run.members],
        "findings": [finding.to_json() for finding in run.findings],
    }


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
        "ranks": _ranks([one for one in run.members if one.attempt == run.attempts - 1]),
        "hosts": phrases.listed(sorted({member.host for member in run.members}), most=8),
    }
    return {name: value for name, value in facts.items() if value not in (None, "")}


def _ranks(members: list[Member]) -> str | None:
    """How far each came, where there are several."""
    reached: dict[int, list[int]] = {}
    for member in members:
        if member.rank is not None:
            reached.setdefault(member.job_step, []).append(member.rank)
    ranks = sum(map(len, reached.values()))
    if ranks < 2 or not any(reached):
        return None
    if len(reached) == 1:
        return f"{ranks}, of {phrases.count(next(iter(reached)), 'step')} each"
    told = [f"{phrases.ranks(own)} at step {step}" for step, own in reached.items()]
    return f"{ranks}: {phrases.listed(told)}"


def _attempts(run: Assessment) -> dict[str, str]:
    """The job's steps that each one took."""
    told = {}
    for attempt, start in run.starts if run.attempts > 1 else ():
        ends = [one.job_step for one in run.members if one.attempt == attempt and one.steps]
        told[str(attempt)] = f"steps {start + 1} to {max(ends)}" if ends else "no step"
    return told if any(member.steps for member in run.members) else {}


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            is_shown_plainly = isinstance(value, str | float)
            yield prefix + key, value if is_shown_plainly else json.dumps(value, ensure_ascii=False)
