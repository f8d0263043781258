"""When the supervisor updates the store. Readers update it themselves, so it can wait.

An update takes about a fifth of a second of CPU however little is new, which a job that uses every
core would feel if it came every few seconds.
"""

LEAST_S, MOST_S = 5.0, 60.0
# What a reader, or the end of the job, may be left to import: under a second's work.
BACKLOG_BYTES = 2 << 20


class Pacing:
    def __init__(self, now: float) -> None:
        self._began = self._due = now
        self._imported = 0

    def take_turn(self, now: float, logged: int) -> bool:
        """Whether to update, given the size of the run's logs. Pauses grow with the run's age."""
        if now < self._due and logged - self._imported < BACKLOG_BYTES:
            return False
        self._due, self._imported = now + min(MOST_S, (now - self._began) / 2), logged
        return True
