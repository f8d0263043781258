"""A run as HTML: its status, findings, coverage, config and console output."""

import re
import shlex
from collections.abc import Sequence

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Member, Status
from tracker.analysis.findings import Finding, Severity
from tracker.render import terminal
from tracker.render.figures.hang import stalls
from tracker.render.figures.markup import (
    folded,
    join,
    muted,
    page_url,
    prose,
    table,
    tag,
    time_text,
    value_text,
)
from tracker.runners.probe.flatten import flatten
from tracker.store.script_output import Line

_MAX_PARAMETERS = 8
_MAX_FINDINGS = 30
_MAX_ALERTS = 2
_MAX_LATEST = 9
_STATUS_TONES = {
    Status.RUNNING: "live",
    Status.FINISHED: "quiet",
    Status.FAILED: "error",
    Status.HUNG: "error",
    Status.KILLED: "warning",
    Status.LOST: "warning",
}
_DESYNC_KINDS = ("replica_desync", "tied_weight_desync", "overflow_disagreement")
_LAYER_KINDS = (
    *("loss_spike", "non_finite", "untrained_parameters", "frozen_parameters"),
    *("stale_gradients", "zero_learning_rate"),
)
_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def status_pill(status: Status) -> Markup:
    return tag(f"span.pill.{_STATUS_TONES[status]}", str(status))


def health(errors: int, warnings: int) -> Markup:
    """In signs and words as well as in colour."""
    pills = []
    for severity, sign, count in (("error", "✕", errors), ("warning", "!", warnings)):
        number, noun = phrases.count(count, severity).split()
        if count:
            pills.append(
                tag(f"span.pill.{severity}", f"{sign} {number}", tag("span.noun", f" {noun}"))
            )
    return join(pills) or tag("span.muted", "✓", tag("span.noun", " no findings"))


def banner(tone: str, title: object, *lines: object) -> Markup:
    paragraphs = [tag("p", prose(line)) for line in lines]
    return tag(f"div.card.{tone}", tag("div.title", prose(title)), paragraphs)


def finding_card(
    finding: Finding, members: Sequence[Member] = (), run_id: str | None = None
) -> Markup:
    """With `run_id`, the card links to the pages that show more."""
    head = [
        tag(f"span.pill.{finding.severity}", str(finding.severity)),
        tag("b", finding.kind),
        finding.step is not None and tag("span", f"at {terminal.step_text(finding)}"),
        bool(attempt := terminal.attempt_text(finding)) and tag("span", attempt),
        finding.resolved and tag("span.pill.quiet", "resolved"),
        finding.caused_by and tag("span.muted", f"follows from {finding.caused_by}"),
        tag("span.muted.id", finding.id),
    ]
    card = f"div.card.finding.{'quiet' if finding.resolved else finding.severity}"
    return tag(card, tag("div.head", head), finding_body(finding, members, run_id))


def finding_body(
    finding: Finding, members: Sequence[Member] = (), run_id: str | None = None
) -> Markup:
    details, traceback = _details(finding), finding.evidence.get("traceback")
    return join(
        tag("p.summary", prose(finding.summary)),
        bool(details) and tag("pre", prose("\n".join(details))),
        bool(traceback) and folded("Traceback", tag("pre", traceback), is_open=True),
        _parameter_chips(finding, run_id),
        labelled("Where", terminal.hosts_text(finding, members)),
        labelled("Advice", prose(finding.advice)),
        _next_page(finding, run_id) if run_id else None,
    )


def labelled(label: str, text: str) -> Markup | None:
    return tag("p", tag("span.label", label), text) if text else None


def _details(finding: Finding) -> list[str]:
    """Without a hang's stacks and a crash's traceback, which they repeat for the terminal."""
    if finding.evidence.get("stacks"):
        return []
    traceback = finding.evidence.get("traceback")
    repeated = {*traceback.splitlines(), "  ..."} if traceback else set()
    return [str(line) for line in finding.evidence.get("details", ()) if line not in repeated]


def _parameter_chips(finding: Finding, run_id: str | None) -> Markup | None:
    if not finding.parameters:
        return None
    names = [tag("code", name) for name in finding.parameters[:_MAX_PARAMETERS]]
    if run_id:
        at = {"run": run_id, "attempt": finding.attempt, "step": finding.job_step}
        page = "model" if finding.kind in _LAYER_KINDS else "ranks"
        names = [
            tag("a", shown, href=page_url(page, **at, parameter=name))
            for shown, name in zip(names, finding.parameters, strict=False)
        ]
    rest = len(finding.parameters) - len(names)
    more = rest > 0 and tag("span.muted", f"and {rest:,} more")
    return tag("p.chips", tag("span.label", "Parameters"), names, more)


def _next_page(finding: Finding, run_id: str) -> Markup | None:
    if stalls([finding]):
        label, target = "Who waits for whom", page_url("hang", run=run_id, finding=finding.id)
    elif finding.kind == "crash":
        label, target = "Output of the rank", page_url("logs", run=run_id, rank=finding.ranks[:8])
    elif finding.kind in _DESYNC_KINDS:
        at = {"run": run_id, "attempt": finding.attempt, "step": finding.job_step}
        label, target = "Ranks at this step", page_url("ranks", **at)
    elif finding.kind in _LAYER_KINDS:
        at = {"run": run_id, "attempt": finding.attempt, "step": finding.job_step}
        scale = "past" if finding.kind == "loss_spike" else None
        label, target = "Layers at this step", page_url("model", **at, scale=scale)
    elif finding.kind == "straggler":
        label, target = "Step time by rank", page_url("timing", run=run_id)
    else:
        return None
    return tag("p", tag("a", f"{label} →", href=target))


def findings_panel(run: Assessment, linked: bool = False) -> Markup:
    """Root cause first. A run without alarms says what was checked."""
    run_id = run.run_id if linked else None
    alarms = [finding for finding in run.findings if finding.is_alarm]
    notes = [finding for finding in run.findings if finding.severity is Severity.INFO]
    cards = [finding_card(f, run.members, run_id) for f in (alarms + notes)[:_MAX_FINDINGS]]
    shown = min(len(alarms), 3)
    checked = terminal.coverage_lines(run)
    if alarms:
        verdict = tag("div.muted", [tag("p", prose(line)) for line in checked])
    elif run.status in (Status.RUNNING, Status.FINISHED):
        verdict = banner("good" if run.steps else "quiet", "No findings", *checked)
    else:
        code = f" with exit code {run.exit_code}" if run.exit_code else ""
        verdict = banner("warning", f"No findings, but the run is {run.status}{code}", *checked)
    rest = len(run.findings) - shown
    unlisted = len(run.findings) - len(cards)
    more = rest > 0 and folded(
        phrases.count(rest, "more finding" if shown else "note"),
        cards[shown:],
        unlisted > 0 and muted(f"`tracker findings` lists {unlisted:,} more."),
    )
    return join([cards[:shown], more, verdict] if alarms else [verdict, more])


def alerts_panel(run: Assessment) -> Markup | None:
    """What the script raised, and the thresholds that were crossed. Newest first."""
    cards = [
        tag(
            f"div.card.alert.{alert.severity}",
            tag(
                "div.head",
                tag(f"span.pill.{alert.severity}", f"{alert.severity} alert"),
                tag("b", alert.title),
                alert.step is not None and tag("span", f"at step {alert.step:,}"),
                run.world_size > 1 and alert.rank is not None and tag("span", f"rank {alert.rank}"),
                tag("span.muted", f"{time_text(alert.time)} UTC"),
            ),
            alert.text and tag("p.notes", alert.text),
        )
        for alert in reversed(run.alerts)
    ]
    rest = cards[_MAX_ALERTS:]
    more = bool(rest) and folded(phrases.count(len(rest), "earlier alert"), rest)
    return join(cards[:_MAX_ALERTS], more) or None


def latest_panel(run: Assessment) -> Markup | None:
    """The first numbers of the summary, those of evaluation first."""
    numbers = [
        (key, value)
        for key, value in flatten(run.description.summary)
        if type(value) in (int, float) and not key.startswith("_")
    ]
    numbers.sort(key=lambda pair: not pair[0].lower().startswith(("eval", "val", "test")))
    tiles = [
        tag("div", tag("dt", key, title=key), tag("dd", value_text(value)))
        for key, value in numbers[:_MAX_LATEST]
    ]
    return tag("dl.latest", tiles) if tiles else None


def about_panel(run: Assessment) -> Markup:
    about = run.description
    started = {"command": shlex.join(about.command)} if about.command else {}
    parts = {
        "Config": about.config,
        "Summary": about.summary,
        "Command and environment": started | about.provenance,
    }
    rows = {title: [(k, value_text(v)) for k, v in flatten(own)] for title, own in parts.items()}
    sections = [
        folded(title, table((), own, ".pairs"), is_open=title == "Config")
        for title, own in rows.items()
        if own
    ]
    return tag("div.columns.about", sections[:1], tag("div", sections[1:]))


def console_panel(lines: Sequence[Line], url: str | None = None, marked: str = "") -> Markup:
    """On the page at `url`, each time links to its line, and new lines wait while one reads."""

    def row(line: Line) -> Markup:
        time = tag(
            "a.muted" if url else "span.muted",
            f"{line.time:%m-%d %H:%M:%S}",
            href=url and f"{url}&line={line.id}",
            title=f"{line.time:%Y-%m-%d %H:%M:%S.%f} UTC",
        )
        return tag(
            f"div.line{'.stderr' * (line.stream == 'stderr')}{'.marked' * (line.id == marked)}",
            time,
            tag("span.muted", "launcher" if line.rank is None else f"rank {line.rank}"),
            tag("span.muted", f"step {line.step}" if line.step else ""),
            tag("span", _TERMINAL_STYLE.sub("", line.text)),
        )

    return tag("div.console", tag("div", map(row, lines)), data_view=url and url + marked)
