"""A comparison as text for a terminal or a failing test."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from tracker.analysis import phrases
from tracker.compare.result import ComparedRun, Comparison, Verdict
from tracker.render import terminal

_COLOURS = {Verdict.MATCH: "green", Verdict.DIVERGED: "red", Verdict.INCONCLUSIVE: "yellow"}
_MAX_LINES = 12
_MAX_CHARACTERS = 100


def report_text(comparison: Comparison) -> str:
    """Styled text, for `click.echo`."""
    verdict = click.style(comparison.verdict.upper(), fg=_COLOURS[comparison.verdict], bold=True)
    head = f"{verdict}: {_run(comparison.candidate)} against {_run(comparison.reference)}"
    blocks = [terminal.finding_text(finding) for finding in comparison.findings]
    if not blocks:
        advice = f"\nAdvice: {comparison.advice}" if comparison.advice else ""
        blocks = [phrases.printable(comparison.summary + advice)]
    sections = {
        "Compared": list(_compared(comparison)),
        "Unmatched": [
            f"{p.parameter} {list(p.shape)}, in the {p.run}" for p in comparison.unmatched
        ],
        "Other differences (reference -> candidate)": [
            f"{d.section} {d.key}: {_value(d.reference)} -> {_value(d.candidate)}"
            for d in comparison.differences
        ],
        "Notes": list(comparison.notes),
    }
    listed = [_section(title, lines) for title, lines in sections.items() if lines]
    return "\n\n".join([head, *blocks, *listed])


def _run(run: ComparedRun) -> str:
    facts = [run.id, phrases.count(run.world_size, "rank"), phrases.count(run.steps, "step")]
    return phrases.printable(f"{run.name} ({', '.join(facts)})")


def _compared(comparison: Comparison) -> Iterator[str]:
    for (layout, by), count in Counter((m.layout, m.by) for m in comparison.matches).items():
        yield f"{phrases.count(count, 'parameter')}, matched by {by}: {layout}"
    judged = [cell for cell in comparison.distances if cell.tolerance]
    if judged and comparison.verdict is Verdict.MATCH:
        cell = max(judged, key=lambda cell: cell.distance / (cell.tolerance or 1))
        yield (
            f"Closest to its tolerance: the {cell.quantity} of {cell.parameter} at step "
            f"{cell.step}, distance {cell.distance:.2g}, tolerance {cell.tolerance:.2g}"
        )


def _value(value: Any) -> str:
    text = "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_CHARACTERS else f"...{text[3 - _MAX_CHARACTERS :]}"


def _section(title: str, lines: list[str]) -> str:
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more, which --json lists"]
    shown = (phrases.printable(line).replace("\n", "\\n") for line in lines)
    return "\n  ".join([click.style(title, bold=True), *shown])
