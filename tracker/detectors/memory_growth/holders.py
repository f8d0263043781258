"""What holds the memory that grows, and whether that has a bound."""

from collections import deque
from typing import NamedTuple

from tracker.detectors.memory_growth.trend import Growth
from tracker.runners.probe.events import Container, MemoryEvent

MIN_SHARE = 1 / 3  # of the growth; what the allocator loses to fragmentation can be the rest
RECENT_SAMPLES = 32


class Holder(NamedTuple):
    name: str | None  # of the script's container; None for an array that was allocated whole
    steps_to_fill: float | None  # if it has a bound


class Holders:
    """One rank's."""

    def __init__(self) -> None:
        # The step, the resident bytes and the allocated ones.
        self._allocated: deque[tuple[int, int, int]] = deque(maxlen=RECENT_SAMPLES)
        self._searches: deque[tuple[int, list[Container]]] = deque(maxlen=2)

    def add(self, event: MemoryEvent) -> None:
        if event.host and event.allocated:
            self._allocated.append((event.step, event.host, event.allocated))
        if event.containers is not None:
            self._searches.append((event.step, event.containers))

    def of(self, place: str, growth: Growth) -> Holder | None:
        found = self._container(growth, place == "device") if place != "workers" else None
        return found or (self._preallocated(growth) if place == "host" else None)

    def _container(self, growth: Growth, on_gpu: bool) -> Holder | None:
        if len(self._searches) < 2:
            return None
        (first, earlier), (last, later) = self._searches
        sizes = {one.name: one.items for one in earlier}
        rates = {
            one: (one.items - sizes[one.name]) / (last - first) * one.bytes / one.items
            for one in later
            if one.on_gpu == on_gpu and one.items > sizes.get(one.name, one.items)
        }
        # A replay buffer may have a container for each field.
        bounded = {one: rate for one, rate in rates.items() if one.items <= (one.capacity or 0)}
        if (rate := sum(bounded.values())) >= MIN_SHARE * growth.per_step:
            left = sum(one.bytes * ((one.capacity or 0) / one.items - 1) for one in bounded) / rate
            since = growth.last_step - last
            # Growth that goes on long after it must have been full is something else's.
            if 2 * left >= since:
                return Holder(max(bounded, key=rates.__getitem__).name, max(0, left - since))
        elif sum(rates.values()) >= MIN_SHARE * growth.per_step:
            return Holder(max(rates, key=rates.__getitem__).name, None)
        return None

    def _preallocated(self, growth: Growth) -> Holder | None:
        """The kernel gives an array its pages as they are first written to."""
        middle = (growth.first_step + growth.last_step) / 2
        samples = [one for one in self._allocated if one[0] >= middle]
        if len(samples) < 2:
            return None
        (_, was_resident, was_allocated), (_, resident, allocated) = samples[0], samples[-1]
        is_filled = allocated - was_allocated < (resident - was_resident) / 8
        return Holder(None, max(0, allocated - resident) / growth.per_step) if is_filled else None
