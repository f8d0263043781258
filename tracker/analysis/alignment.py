"""Lines up the steps of the ranks, so that detectors see one iteration at a time."""

from collections import defaultdict, deque
from collections.abc import Iterator

from tracker.analysis.state import LATE_S, AlignedStep, Attempt
from tracker.analysis.steps import Step

# How far the leading rank may get ahead before the others are no longer waited for.
MAX_STEPS_AHEAD = 2048
MAX_STEPS_WAITING = 200_000
# A rank has stopped training once it is this far behind, and has logged no step for this long.
STOPPED_STEPS = 16
STOPPED_S = 30.0


class Alignment:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._queues: dict[int, deque[tuple[int, Step]]] = defaultdict(deque)
        self._side_steps: dict[int, int] = defaultdict(int)
        self._next = 0
        self._furthest = -1
        self.late = 0  # steps that came after the other ranks' had been judged
        self._idle: set[int] = set()  # ranks that are not waited for
        self.is_outdated = False  # one of them has stepped after all, too late to be judged

    def add(self, step: Step) -> None:
        if step.number and step.table.is_side_step(step.optimizers):
            self._side_steps[step.rank] += 1
            return
        position = step.number - self._side_steps[step.rank]
        if position < self._next:
            self.late += 1
            self.is_outdated |= step.rank in self._idle
            return
        self._idle.discard(step.rank)
        self._queues[step.rank].append((position, step))
        self._furthest = max(self._furthest, position)

    def backlog(self, rank: int) -> int:
        return len(self._queues[rank])

    def skip_idle_ranks(self, now: float) -> None:
        """Stop waiting for ranks that do not train, as an evaluator or a rollout server does not.

        Call it once every log has been read to its end: until then, any rank may seem idle.
        """
        attempt, lead = self._attempt, self._furthest - self._next
        waiting = [queue[0][1] for queue in self._queues.values() if queue]
        nodes = attempt.nodes
        if not waiting or self._furthest < 2 or any(node.is_late(now) for node in nodes):
            return
        behind = {rank for rank in range(attempt.world_size) if not self._queues[rank]} - self._idle
        last = {r: p.last_step for r, p in attempt.ranks.items() if r in behind and p.last_step}
        stopped = {
            rank
            for rank, step in last.items()
            if lead >= STOPPED_STEPS and attempt.ranks[rank].last_time - step.event.time > STOPPED_S
        }
        if not (unstarted := behind - last.keys()) and not stopped:
            return
        # DDP and DTensors keep their ranks in step, and another host's log may be on its way.
        in_step = _declared_ranks(waiting)
        hosts = {process.host for process in attempt.ranks.values()}
        is_local = len(hosts) == 1 and not any(node.is_shipped for node in nodes)
        waited = max(attempt.ranks[step.rank].last_time - step.event.time for step in waiting)
        if waited > LATE_S:
            self._idle |= unstarted | (stopped - in_step)
        elif is_local:
            self._idle |= (unstarted | stopped) - in_step

    def ready(self) -> Iterator[AlignedStep]:
        while self._next <= self._furthest and not self._must_wait():
            ranks = {
                rank: queue.popleft()[1]
                for rank, queue in sorted(self._queues.items())
                if queue and queue[0][0] == self._next
            }
            self._next += 1
            if ranks:
                yield AlignedStep(min(step.number for step in ranks.values()), ranks)
            else:  # a leap in the step numbers is not walked one by one
                heads = (queue[0][0] for queue in self._queues.values() if queue)
                reach = self._furthest - MAX_STEPS_AHEAD
                self._next = max(self._next, min([reach, *(h for h in heads if h >= self._next)]))

    def _must_wait(self) -> bool:
        attempt = self._attempt
        max_lead = min(MAX_STEPS_AHEAD, MAX_STEPS_WAITING // attempt.world_size)
        if attempt.run.over or self._furthest - self._next >= max_lead:
            return False
        if len(attempt.ranks) + len(self._idle.difference(attempt.ranks)) < attempt.world_size:
            return True
        return any(
            not (self._queues[rank] or process.ended or rank in self._idle)
            for rank, process in attempt.ranks.items()
        )


def _declared_ranks(steps: list[Step]) -> set[int]:
    groupings = (one for table in {step.table for step in steps} for one in table.groupings)
    groups = (ranks for one in groupings for ranks in (one.ddp, *(a.ranks for a in one.mesh)))
    return set().union(*{id(ranks): ranks for ranks in groups}.values())
