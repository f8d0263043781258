"""Makes one story of an attempt's findings: each is linked to its cause, and causes come first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity

_DRIFT = (
    Kind.HYPERPARAMETER_DESYNC,
    Kind.OVERFLOW_DISAGREEMENT,
    Kind.COLLECTIVE_MISMATCH,
    Kind.STALE_CHECKPOINT,
    Kind.STALE_GRADIENTS,
    Kind.FROZEN_PARAMETERS,
    Kind.NON_FINITE,
)
# What a kind can follow from, the nearest cause first.
CAUSES: dict[Kind, tuple[Kind, ...]] = {
    Kind.REPLICA_DESYNC: _DRIFT,
    Kind.TIED_WEIGHT_DESYNC: (*_DRIFT, Kind.REPLICA_DESYNC),
    Kind.NON_FINITE: (Kind.OVERFLOW_DISAGREEMENT, Kind.COLLECTIVE_MISMATCH, Kind.EMPTY_LOSS),
    Kind.STALE_GRADIENTS: (Kind.FROZEN_PARAMETERS,),
    Kind.COLLECTIVE_MISMATCH: (Kind.OVERFLOW_DISAGREEMENT,),
    Kind.HANG: (Kind.COLLECTIVE_MISMATCH, Kind.OVERFLOW_DISAGREEMENT, Kind.CRASH),
    Kind.CRASH: (Kind.COLLECTIVE_MISMATCH, Kind.HANG, Kind.OVERFLOW_DISAGREEMENT, Kind.NON_FINITE),
    Kind.LOSS_SPIKE: (Kind.STALE_CHECKPOINT,),
}
_MOST_STEPS_LATER = 2
STOPS = (Kind.HANG, Kind.COLLECTIVE_MISMATCH, Kind.CRASH)


def tell(findings: Sequence[Finding], over: bool) -> list[Finding]:
    found = sorted(_with_stops(findings, over), key=_moment)
    linked = [_linked(finding, found) for finding in found]

    def tree(finding: Finding) -> Iterator[Finding]:
        yield finding
        for effect in linked:
            if effect.caused_by == finding.id:
                yield from tree(effect)

    trees = [list(tree(finding)) for finding in linked if finding.caused_by is None]
    trees.sort(key=lambda told: min(map(_weight, told)))
    return [finding for told in trees for finding in told]


def _moment(finding: Finding) -> tuple[float, str, str]:
    return math.inf if finding.step is None else finding.step, finding.kind, finding.key


def _weight(finding: Finding) -> tuple[bool, bool, int]:
    return not finding.is_alarm, finding.resolved, list(Severity).index(finding.severity)


def _linked(effect: Finding, findings: Sequence[Finding]) -> Finding:
    for kind in CAUSES.get(effect.kind, ()):
        for cause in findings:
            if cause.kind is kind and _explains(cause, effect):
                return replace(effect, caused_by=cause.id)
    return effect


def _explains(cause: Finding, effect: Finding) -> bool:
    if not cause.is_alarm or cause.resolved:
        return False
    if {cause.kind, effect.kind} == {Kind.HANG, Kind.CRASH}:
        # The rank that others wait for has died; otherwise one that waited has timed out.
        timed_out = "timed_out" in cause.evidence | effect.evidence
        absent_rank_died = not (timed_out or set(cause.ranks).isdisjoint(effect.ranks))
        return absent_rank_died == (cause.kind is Kind.CRASH)
    if cause.step is None or effect.step is None:
        return cause.kind in STOPS
    # Ranks that stop have not all come equally far.
    earliest = -1 if effect.kind in STOPS else 0
    return earliest <= effect.step - cause.step <= _MOST_STEPS_LATER


def _with_stops(findings: Sequence[Finding], over: bool) -> Iterator[Finding]:
    """Tells a disagreement on an overflow together with the collective that it left waiting."""
    stops = [finding for finding in findings if finding.kind in STOPS and not finding.resolved]
    for finding in findings:
        if finding.kind is not Kind.OVERFLOW_DISAGREEMENT:
            yield finding
            continue
        hangs = (stop for stop in stops if stop.kind is Kind.HANG and _explains(finding, stop))
        if awaited := next((hang.evidence.get("awaited") for hang in hangs), None):
            yield _with_awaited(finding, awaited)
        # Ranks that have not finished the step may yet learn of the overflow, and skip it too.
        elif not finding.evidence.get("unfinished") or over:
            yield finding


def _with_awaited(finding: Finding, awaited: dict[str, object]) -> Finding:
    waiting = awaited.get("waiting")
    if not isinstance(waiting, list) or not awaited.get("op"):
        return finding
    site = f" at {awaited['site']}" if awaited.get("site") else ""
    verb = "waits" if len(waiting) == 1 else "wait"
    if set(waiting).isdisjoint(finding.ranks):
        told = (
            f"{phrases.ranks(finding.ranks)} then skipped the {awaited['op']}{site}, in which "
            f"{phrases.ranks(waiting)} {verb}."
        )
    else:
        told = f"{phrases.ranks(waiting)} then {verb} alone in the {awaited['op']}{site}."
    return replace(
        finding,
        summary=f"{finding.summary} {phrases.sentence(told)}",
        evidence=finding.evidence | {"awaited": awaited},
    )
