"""What `tracker status` prints, as text and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.majority import group_ranks
from tracker.analysis.rank_status import RankStatus, distinct_stacks
from tracker.render import terminal
from tracker.runners.probe.events import Frame

_MAX_NATIVE_FRAMES = 12


@dataclass(frozen=True)
class RunStatus:
    run: Assessment
    attempt: int
    ranks: Sequence[RankStatus]  # by rank
    native: Mapping[int, Sequence[Frame]]  # from py-spy, by rank
    problems: Sequence[str]  # why py-spy gave no frames


def status_json(status: RunStatus) -> str:
    ranks = [
        vars(rank)
        | {
            "stack": [frame.as_dict() for frame in rank.stack],
            "native": [frame.as_dict() for frame in status.native.get(rank.rank, ())],
        }
        for rank in status.ranks
    ]
    run = status.run
    return terminal.json_text(
        {"id": run.run_id, "status": run.status, "attempt": status.attempt, "ranks": ranks}
    )


def status_text(status: RunStatus) -> str:
    no_ranks = "No rank has joined a process group or taken a step."
    return "\n".join(
        [
            terminal.summary_text(status.run).partition("\n")[0],
            _table(status.ranks) if status.ranks else no_ranks,
            *map(phrases.printable, [*_stacks(status), *status.problems]),
        ]
    )


def _table(ranks: Sequence[RankStatus]) -> str:
    def doing(rank: RankStatus) -> str:
        return rank.doing + (f" for {phrases.ranks(rank.waits_for)}" if rank.waits_for else "")

    rows = []
    alike = group_ranks((one.rank, (one.host, one.steps, doing(one))) for one in ranks)
    for (host, steps, text), numbers in alike.items():
        idle = min(ranks[number].idle or 0 for number in numbers)
        idle_text = phrases.duration(idle) if idle else ""
        rows.append((phrases.spans(numbers), host, steps, idle_text, text))
    return terminal.table(("rank", "host", "steps", "idle", "where"), rows)


def _stacks(status: RunStatus) -> Iterator[str]:
    for stack in distinct_stacks((rank.rank, rank.stack) for rank in status.ranks):
        yield from stack.lines()
    innermost = ((rank, frames[-_MAX_NATIVE_FRAMES:]) for rank, frames in status.native.items())
    for stack in distinct_stacks(innermost):
        yield f"Innermost frames of {phrases.ranks(stack.ranks)}, from py-spy:"
        for frame in stack.frames:
            line = f":{frame.line}" if frame.line else ""
            yield f"  {frame.file}{line} in {frame.function[:120]}"
