"""Runs that agree as far as they were compared match only if they also went on as they should."""

from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.compare.conditions import Obstacle
from tracker.compare.recording import Recording

ENDINGS = {
    Status.FAILED: "failed",
    Status.KILLED: "was killed",
    Status.HUNG: "hung",
    Status.LOST: "was lost",
}
# Every step is checked for these, while only some are sketched.
_WRONG_WEIGHTS = (Kind.REPLICA_DESYNC, Kind.TIED_WEIGHT_DESYNC, Kind.NON_FINITE)
_SEE_WHY = "Run `tracker findings` on it to see why."


def obstacles(reference: Recording, candidate: Recording) -> Iterator[Obstacle]:
    who = f"The candidate, {candidate.name},"
    made, due = candidate.steps, reference.steps
    if made >= due:
        made, due = candidate.fewest_steps, reference.fewest_steps
    progress = phrases.count(candidate.steps, "step")
    if made < due:
        progress = f"{made:,} of the reference's {phrases.count(due, 'step')}"
        if made < candidate.steps:
            ranks = (rank for rank, log in candidate.ranks.items() if log.last_step == made)
            progress += f" on {phrases.ranks(ranks)}"
    # Of a run that was lost, only the steps show whether it came to its end.
    if candidate.status in ENDINGS and (made < due or candidate.status is not Status.LOST):
        yield Obstacle(f"{who} {ENDINGS[candidate.status]} after {progress}.", _SEE_WHY)
    if made < due and candidate.attempts > candidate.attempt + 1:
        yield Obstacle(
            f"{who} was restarted after {progress}, and only that attempt can be compared.",
            "Record it again without a restart.",
        )
    if made < due and candidate.status is Status.RUNNING:
        yield Obstacle(f"{who} is still running, and has made {progress}.", "Wait for its end.")
    if made < due:
        yield Obstacle(
            f"{who} ended after {progress}.",
            "Train both for the same number of steps. If they should be equal already, look at "
            "the length of the data and at what ends the loop.",
        )
    if reference.status is not Status.FINISHED and reference.steps < candidate.steps:
        ending = ENDINGS.get(reference.status)
        yield Obstacle(
            f"The reference, {reference.name}, {ending or 'is still running'} after "
            f"{reference.steps:,} of the candidate's {phrases.count(candidate.steps, 'step')}.",
            _SEE_WHY if ending else "Wait for its end.",
        )
    shared = {finding.kind for finding in _errors(reference)}
    for finding in _errors(candidate):
        if finding.kind not in shared:
            yield Obstacle(
                f"The compared steps agree, but the candidate, {candidate.name}, has an error of "
                f"its own. {finding.summary}",
                finding.advice,
            )


def _errors(run: Recording) -> Iterator[Finding]:
    for finding in run.findings:
        is_error = finding.severity is Severity.ERROR and not finding.resolved
        if is_error and finding.kind in _WRONG_WEIGHTS:
            yield finding
