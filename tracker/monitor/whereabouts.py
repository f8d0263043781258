"""Where the ranks of a run's latest attempt are at one moment."""

from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.rank_status import RankStatus, rank_statuses
from tracker.detectors.hang.detector import Hang
from tracker.monitor.attempt_analysis import AttemptAnalysis


@dataclass(frozen=True)
class Whereabouts:
    attempt: int
    ranks: list[RankStatus]  # by rank, with the job's step numbers
    started: list[float]  # by rank: tells its process from a later one with that pid


def whereabouts(latest: AttemptAnalysis, run: Assessment, now: float) -> Whereabouts:
    attempt = latest.attempt
    reached = {one.rank: one.job_step for one in run.members if one.attempt == attempt.number}
    ranks = [
        replace(
            status,
            doing=phrases.with_job_steps(status.doing, attempt.job_step),
            steps=reached.get(status.rank, 0),
        )
        for status in rank_statuses(attempt, latest.detector(Hang).states, now)
    ]
    processes = (attempt.ranks.get(status.rank) for status in ranks)
    return Whereabouts(attempt.number, ranks, [one.started if one else 0.0 for one in processes])
