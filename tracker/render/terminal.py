"""Findings, summaries and tables as text for a terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click

from tracker.analysis import phrases
from tracker.analysis.alerts import Alert
from tracker.analysis.assessment import Assessment, Member
from tracker.analysis.findings import Finding, Severity
from tracker.runners.probe.log import spell_non_finite

_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.INFO: "blue"}
_MAX_LISTED = 4


def json_text(value: Any) -> str:
    return json.dumps(spell_non_finite(value), indent=2, allow_nan=False, default=str)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(aligned([header, *rows]))


def aligned(rows: Iterable[Sequence[Any]]) -> list[str]:
    """One line for each row, never wrapped or cut, so that scripts can read it."""
    # rich's own Table takes over a second for 2,000 rows.
    columns = map(_padded, zip(*rows, strict=True))
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _padded(column: Sequence[Any]) -> list[str]:
    texts = ["" if v is None else f"{v:.6g}" if isinstance(v, float) else str(v) for v in column]
    if (whole := "".join(texts)).isascii() and whole.isprintable():  # a cell for each character
        width = max(map(len, texts))
        return [text.ljust(width) for text in texts]
    from rich.cells import cell_len, set_cell_size

    texts = [phrases.printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in texts]
    width = max(map(cell_len, texts))
    return [set_cell_size(text, width) for text in texts]


def finding_text(finding: Finding, members: Sequence[Member] = ()) -> str:
    """Styled text, for `click.echo`. `members` add each rank's host and device."""
    severity = click.style(finding.severity.upper(), fg=_COLOURS[finding.severity], bold=True)
    head = [severity, click.style(finding.kind, bold=True)]
    if finding.step is not None:
        head.append(phrases.printable(f"at {step_text(finding)}"))
    if attempt := attempt_text(finding):
        head.append(f"of {attempt}")
    head.append(f"[{finding.id}]")
    if finding.caused_by:
        head.append(f"follows from [{finding.caused_by}]")
    if finding.resolved and not finding.superseded:
        head.append("(resolved)")
    body = [finding.summary, *finding.evidence.get("details", ())]
    if where := hosts_text(finding, members):
        body.append(f"Where: {where}")
    body.append(f"Advice: {finding.advice}")
    lines = phrases.printable("\n".join(body)).split("\n")
    return "\n  ".join([" ".join(head), *lines])


def alert_text(alert: Alert) -> str:
    """Styled like a finding."""
    severity = click.style(alert.severity.upper(), fg=_COLOURS[alert.severity], bold=True)
    when = "" if alert.step is None else f" at step {alert.step}"
    title = phrases.printable(" ".join(alert.title.split()))
    lines = phrases.printable(alert.text).splitlines()
    return "\n  ".join([f"{severity} alert{when}: {title}", *lines])


def step_text(finding: Finding) -> str:
    return f"step {finding.step if finding.job_step is None else finding.job_step}"


def attempt_text(finding: Finding) -> str:
    """Empty in a job that started only once."""
    if finding.superseded:
        return f"earlier attempt {finding.attempt}"
    return f"attempt {finding.attempt}" if finding.attempt else ""


def hosts_text(finding: Finding, members: Sequence[Member]) -> str:
    hosts: dict[tuple[str, str | None], list[int]] = {}
    for member in members:
        if member.attempt == finding.attempt and member.rank in finding.ranks:
            hosts.setdefault((member.host, member.device), []).append(member.rank)
    texts = [
        f"{phrases.ranks(ranks)} on {host}" + (f" ({device})" if device else "")
        for (host, device), ranks in hosts.items()
    ]
    return phrases.listed(texts, _MAX_LISTED)


def coverage_lines(run: Assessment) -> list[str]:
    gaps = (f"Not checked: {gap}" for gap in run.coverage.not_checked)
    return list(map(phrases.printable, [_checked(run), *gaps]))


def _checked(run: Assessment) -> str:
    if not run.updates:
        if run.steps and not any(member.steps for member in run.members):
            return "Checked: the logged values, for NaN and infinity. No optimizer's step was seen."
        return "No step was seen in the last attempt." if run.steps else "No step was seen."
    coverage = run.coverage
    parameters = phrases.count(coverage.parameters, "parameter")
    ranks = f"{phrases.count(coverage.ranks_recorded, 'rank')} ({run.layout})"
    if not (coverage.parameters_compared and coverage.steps_compared):
        # Under local SGD there are replicas, but only their initial weights are compared.
        when = " after an update" if coverage.parameters_compared else ""
        return f"Checked: {parameters} on {ranks}; none was compared with a replica{when}."
    return (
        f"Checked: replicas of {coverage.parameters_compared} of {parameters}, on {ranks}, at "
        f"{phrases.count(coverage.steps_compared, 'step')}"
        f"{' of the last attempt' if run.attempts > 1 else ''}."
    )


def summary_text(run: Assessment) -> str:
    """The few lines that end a run."""
    facts = [phrases.count(run.steps, "step")]
    if run.final_losses:
        losses = [f"{loss:.4g} ({model})" for model, loss in run.final_losses.items()]
        facts.append(f"final losses {phrases.listed(losses, _MAX_LISTED)}")
    elif run.final_loss is not None:
        facts.append(f"final loss {run.final_loss:.4g}")
    facts.append(_findings_count(run.findings))
    head = f"Run {run.description.name} ({run.run_id}) {run.status}: {', '.join(facts)}."
    return "\n".join([phrases.printable(head), *coverage_lines(run)])


def _findings_count(findings: Sequence[Finding]) -> str:
    earlier = [finding.attempt for finding in findings if finding.superseded]
    new = len(findings) - len(earlier)
    texts = [phrases.count(new, "finding")] if new else []
    if earlier:
        whose = "an earlier attempt" if len(set(earlier)) == 1 else "earlier attempts"
        texts.append(f"{phrases.count(len(earlier), 'finding')} of {whose}")
    return " and ".join(texts) or "no findings"
