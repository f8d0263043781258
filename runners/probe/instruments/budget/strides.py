"""How far to thin. Strides are powers of two, so ranks that choose differently share steps."""

from __future__ import annotations

from collections import deque

LONGEST = 1 << 16
DAY_S = 86_400
SHORTEST_STEP_S = 1e-3  # a host that runs ahead of its device can seem to need no time at all


def stride_for(needed: float, current: int) -> int:
    """The power of two that covers `needed`. It shrinks only with room to spare, so it settles."""
    stride = 1
    while stride < min(LONGEST, needed if stride >= current else needed * 1.25):
        stride *= 2
    return stride


class TimeStride:
    """Keeps the time that measuring takes under a share of the job's own."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._measured: deque[float] = deque(maxlen=7)
        self._own: deque[float] = deque(maxlen=31)
        self.stride = 1

    def count(self, seconds: float, measuring: float) -> None:
        """A step took `seconds`, of which `measuring` is 0 unless it was measured."""
        if measuring:
            self._measured.append(measuring)
        self._own.append(seconds - measuring)

    def review(self) -> None:
        if self._measured:
            allowed = self._share * max(_median(self._own), SHORTEST_STEP_S)
            self.stride = stride_for(_median(self._measured) / allowed, self.stride)


class DiskStride:
    """Keeps one rank's log within its share of the bytes that a day may take.

    A twentieth of the share can be spent at any speed, so a short run is never thinned. The rest
    is a rate, of which the detail gets what the other events leave.
    """

    MEMORY_S = 300  # over which the rates are averaged
    LEAST_ROOM = 0.02  # of the rate, for the detail, however much the other events take

    def __init__(self, bytes_a_day: float) -> None:
        self._reserve = self._credit = bytes_a_day / 20
        self._rate = (bytes_a_day - self._reserve) / DAY_S
        self._seconds = self._other = self._wanted = 0.0
        self.stride = 1

    def spend(self, written: float) -> None:
        """Bytes that say nothing of the rate to come, such as those of the first steps."""
        self._credit -= written

    def review(self, seconds: float, written: float, detail: float, wanted: float) -> None:
        """In `seconds` the log grew by `written`, of which `detail` was detail; unthinned, the
        detail would have been `wanted`."""
        self._credit = min(self._reserve, self._credit + self._rate * seconds - written)
        kept = self.MEMORY_S / (self.MEMORY_S + seconds)
        self._seconds = self._seconds * kept + seconds
        self._other = self._other * kept + max(0, written - detail)
        self._wanted = self._wanted * kept + wanted
        if self._credit < self._reserve / 4 or self.stride > 1:
            allowed = self._rate * self._seconds
            room = max(allowed - self._other, allowed * self.LEAST_ROOM, 1e-9)
            self.stride = stride_for(self._wanted / room, self.stride)


def cap_stride(fullness: float) -> int:
    """For a data folder that is this share of its cap."""
    return 1024 if fullness >= 1 else 128 if fullness >= 0.9 else 16 if fullness >= 0.8 else 1


def _median(values: deque[float]) -> float:
    return sorted(values)[len(values) // 2]
