"""Links each of an attempt's findings to its cause, and puts root causes first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.detectors.catalogue import KINDS

_MAX_STEPS_LATER = 2


def in_causal_order(findings: Sequence[Finding], is_over: bool) -> list[Finding]:
    """Each root cause is followed by its effects. The most urgent of those chains comes first."""
    found = sorted(_with_overflow_outcomes(findings, is_over), key=_chronological)
    linked = [replace(finding, caused_by=_cause(finding, found)) for finding in found]

    def with_effects(finding: Finding) -> Iterator[Finding]:
        yield finding
        for effect in linked:
            if effect.caused_by == finding.id:
                yield from with_effects(effect)

    chains = [list(with_effects(finding)) for finding in linked if finding.caused_by is None]
    chains.sort(
        key=lambda chain: min((not f.is_alarm, f.resolved, f.severity.order) for f in chain)
    )
    return [finding for chain in chains for finding in chain]


def _chronological(finding: Finding) -> tuple[float, str, str]:
    return math.inf if finding.step is None else finding.step, finding.kind, finding.key


def _cause(effect: Finding, findings: Sequence[Finding]) -> str | None:
    causes = (one for kind in KINDS[effect.kind].causes for one in findings if one.kind == kind)
    return next((cause.id for cause in causes if _explains(cause, effect)), None)


def _explains(cause: Finding, effect: Finding) -> bool:
    if not cause.is_alarm or cause.resolved:
        return False
    if {cause.kind, effect.kind} == {"hang", "crash"}:
        # The rank that others wait for has died; otherwise one that waited has timed out.
        timed_out = "timed_out" in cause.evidence | effect.evidence
        absent_rank_died = not (timed_out or set(cause.ranks).isdisjoint(effect.ranks))
        return absent_rank_died == (cause.kind == "crash")
    if cause.step is None or effect.step is None:
        return KINDS[cause.kind].stops_job
    # Ranks that stop have not all come equally far.
    earliest = -1 if KINDS[effect.kind].stops_job else 0
    return earliest <= effect.step - cause.step <= _MAX_STEPS_LATER


def _with_overflow_outcomes(findings: Sequence[Finding], is_over: bool) -> Iterator[Finding]:
    """A disagreement on an overflow also names the collective that it left waiting."""
    hangs = [finding for finding in findings if finding.kind == "hang" and not finding.resolved]
    for finding in findings:
        if finding.kind != "overflow_disagreement":
            yield finding
            continue
        hang = next((hang for hang in hangs if _explains(finding, hang)), None)
        if awaited := hang and hang.evidence.get("awaited"):
            yield _with_awaited(finding, awaited)
        # Ranks that have not finished the step may yet learn of the overflow, and skip it too.
        elif is_over or not finding.evidence.get("unfinished"):
            yield finding


def _with_awaited(finding: Finding, awaited: dict[str, Any]) -> Finding:
    waiting = awaited.get("waiting")
    if not isinstance(waiting, list) or not awaited.get("op"):
        return finding
    call = awaited["op"] + (f" at {awaited['site']}" if awaited.get("site") else "")
    wait = f"{phrases.ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
    if set(waiting).isdisjoint(finding.ranks):
        outcome = f"{phrases.ranks(finding.ranks)} then skipped the {call}, in which {wait}."
    else:
        outcome = f"Now {wait} alone in the {call}."
    return replace(
        finding,
        summary=f"{finding.summary} {phrases.sentence(outcome)}",
        evidence=finding.evidence | {"awaited": awaited},
    )
