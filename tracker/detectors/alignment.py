"""Lines up the steps of the ranks, so that detectors see one iteration at a time."""

from collections import defaultdict, deque
from collections.abc import Iterator

from tracker.detectors.state import AlignedStep, Attempt
from tracker.logs.records import Step

# How far the foremost rank may get ahead before the others are no longer waited for.
MOST_STEPS_AHEAD = 2048
MOST_STEPS_WAITING = 200_000


class Alignment:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._queues: dict[int, deque[tuple[int, Step]]] = defaultdict(deque)
        self._side_steps: dict[int, int] = defaultdict(int)
        self._next = 0
        self._foremost = -1
        self.late = 0  # steps that came after the other ranks' had been judged

    def add(self, step: Step) -> None:
        if step.number and step.table.is_side_step(step.optimizers):
            self._side_steps[step.rank] += 1
            return
        position = step.number - self._side_steps[step.rank]
        if position < self._next:
            self.late += 1
            return
        self._queues[step.rank].append((position, step))
        self._foremost = max(self._foremost, position)

    def backlog(self, rank: int) -> int:
        return len(self._queues[rank])

    def ready(self) -> Iterator[AlignedStep]:
        while self._next <= self._foremost and not self._someone_is_expected():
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
                reach = self._foremost - MOST_STEPS_AHEAD
                self._next = max(self._next, min([reach, *(h for h in heads if h >= self._next)]))

    def _someone_is_expected(self) -> bool:
        attempt = self._attempt
        patience = min(MOST_STEPS_AHEAD, MOST_STEPS_WAITING // attempt.world_size)
        if attempt.run.over or self._foremost - self._next >= patience:
            return False
        return len(attempt.ranks) < attempt.world_size or any(
            not process.ended and not self._queues[rank] for rank, process in attempt.ranks.items()
        )
