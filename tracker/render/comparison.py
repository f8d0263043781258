"""A comparison as text for a terminal or a failing test."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.result import ComparedRun, Comparison, Verdict

_COLOURS = {Verdict.MATCH: "green", Verdict.DIVERGED: "red", Verdict.INCONCLUSIVE: "yellow"}
_HEADLINES = {
    Verdict.MATCH: "{candidate} computes what {reference} does.",
    Verdict.DIVERGED: "{candidate} does not compute what {reference} does.",
    Verdict.INCONCLUSIVE: "{candidate} may or may not compute what {reference} does.",
}
PAIRED_BY = {
    "name": "their names",
    "content": "their initial values",
    "order": "their order in the model",
    "mapping": "the mapping that you gave",
}
_MAX_LINES = 12
_MAX_CHARACTERS = 100


def report_text(comparison: Comparison) -> str:
    """Styled text, for `click.echo`. What differs and what to do come first."""
    verdict = click.style(comparison.verdict.upper(), fg=_COLOURS[comparison.verdict], bold=True)
    runs = {"reference": comparison.reference, "candidate": comparison.candidate}
    names = {role: run.name for role, run in runs.items()}
    head = phrases.printable(_HEADLINES[comparison.verdict].format(**names))
    blocks = [
        _conclusion(found.summary, found.advice, *_details(found, comparison.candidate))
        for found in comparison.findings
    ] or [_conclusion(comparison.summary, comparison.advice, *_nearest_miss(comparison))]
    sections = {
        "Notes": list(comparison.notes),
        "Parameters that only one run has": [
            f"{p.parameter}, of shape {list(p.shape)}, in the {p.run}" for p in comparison.unmatched
        ],
        "Compared": [*(_run(role, run) for role, run in runs.items()), *_pairs(comparison)],
        "Other differences (reference -> candidate)": [
            f"{d.section} {d.key}: {_value(d.reference)} -> {_value(d.candidate)}"
            for d in comparison.differences
        ],
    }
    listed = [_section(title, lines) for title, lines in sections.items() if lines]
    return "\n\n".join([f"{verdict}: {head}", *blocks, *listed])


def _conclusion(summary: str, advice: str, *details: str) -> str:
    lines = [summary, *details, *([f"What to do: {advice}"] if advice else [])]
    return phrases.printable("\n".join(lines)).replace("\n", "\n  ")


def _details(finding: Finding, candidate: ComparedRun) -> Iterator[str]:
    yield from finding.evidence.get("details", ())
    if 0 < len(finding.ranks) < candidate.world_size:
        yield f"This is on {phrases.ranks(finding.ranks)} of the candidate."


def _nearest_miss(comparison: Comparison) -> Iterator[str]:
    judged = [cell for cell in comparison.distances if cell.tolerance and cell.distance]
    if judged and comparison.verdict is Verdict.MATCH:
        cell = max(judged, key=lambda cell: cell.distance / (cell.tolerance or 1))
        yield f"{cell} Nothing comes nearer to its limit."


def _run(role: str, run: ComparedRun) -> str:
    size = f"{phrases.count(run.steps, 'step')} on {phrases.count(run.world_size, 'rank')}"
    return f"The {role} is {run.name} ({run.id}): {size}."


def _pairs(comparison: Comparison) -> Iterator[str]:
    for (layout, by), count in Counter((m.layout, m.by) for m in comparison.matches).items():
        held = "" if layout == "whole" else f" The candidate holds each {layout_text(layout)}."
        yield f"{phrases.count(count, 'parameter')}, paired by {PAIRED_BY[by]}.{held}"


def layout_text(layout: str) -> str:
    """`Match.layout`, to follow `The candidate holds it`."""
    if layout.startswith("whole"):
        return layout.replace("whole", "unsharded", 1)
    return "as " + layout.replace("replicas, each whole", "unsharded replicas")


def _value(value: Any) -> str:
    text = "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_CHARACTERS else f"...{text[3 - _MAX_CHARACTERS :]}"


def _section(title: str, lines: list[str]) -> str:
    if len(lines) > _MAX_LINES:
        lines = [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more, which --json lists"]
    shown = (phrases.printable(line).replace("\n", "\\n") for line in lines)
    return "\n  ".join([click.style(title, bold=True), *shown])
