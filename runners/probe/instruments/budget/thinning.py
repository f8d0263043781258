"""Decides on which steps the weights are measured, and on which the detail is logged."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from typing import Any

from ...checksums.dispatch import missing_kernel
from ...core import Instrument, Probe, Step
from ...device.cuda import record_event, recycle_event
from ...device.readback import then
from ...events import CostEvent, ThinnedEvent
from ...gpu_kernels.selection import poll_self_tests
from ...hooks.guard import Stopwatch
from ...log import pack, warn
from ...models.placement import Placements
from ...variables import DETAIL_WANTED, SHARDS_NAMED
from .length import LengthStride, MarkChanges
from .settings import SHARE_WITHOUT_KERNEL, SIZE_CAP, TIME_INSTRUMENTS, UNSET, read_settings
from .strides import DiskStride, DiskUsage, TimeStride, cap_stride, detail_bytes, stride_for

FULL_STEPS = 8  # the first ones are never thinned
REVIEW_S = 5
NORMS_PER_DETAIL = 8
# After an alarm. Ranks notice it up to a second apart, and their whole steps must overlap.
ALARM_STEPS, ALARM_S = 16, 5

MAX_STEPS_WAITING = 64

_UNTIMED = contextlib.nullcontext()


class Budget(Instrument):
    """Thins to the steps whose number is a multiple of a stride, and logs each change of it."""

    name = "budget"
    backends = ("torch", "oneflow")
    clock = staticmethod(time.monotonic)

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._settings, self._problems = read_settings()
        self._stopwatch = Stopwatch(probe.guard) if os.environ.get(TIME_INSTRUMENTS) else None
        self._placements = Placements({})
        self._begin()

    def on_rank(self) -> None:
        self._begin()
        if self.probe.log.rank == 0:
            for problem in self._problems:
                warn(f"{problem} The default is used.")

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        self._placements = placements

    def _begin(self) -> None:
        log, (_, bytes_a_day, size_cap) = self.probe.log, self._settings
        self._timer: Timer | None = None  # while there is a time budget
        self._without_kernel: str | None = None  # why, where that is the reason for a time budget
        self._disk = DiskStride(bytes_a_day / log.world_size) if bytes_a_day else None
        # Replicas with a parameter that is meant to differ never have the same digest.
        is_thinned = bytes_a_day and not os.environ.get(SHARDS_NAMED)
        self._length = LengthStride(log.world_size) if is_thinned else None
        self._by_length = 1
        self._mark_changes: MarkChanges | None = None  # while only the run's length thins it
        self._norms_stride = 1
        self._folder = log.folder or ""
        self._usage = DiskUsage(self._folder, size_cap) if size_cap else None
        self._step, self._measured, self._detailed = -1, True, True
        # For each of the two things thinned: the stride and its reason, as needed and as logged.
        self._needed = self._logged = {"measures": (1, "time"), "detail": (1, "disk")}
        self._stepped = self._reviewed = self._next_poll = self._wanted_until = self.clock()
        self._has_warned = False
        self._size = self._alarm = self._wanted_through = 0
        self._steps = self._details = 0  # since the last review

    def measures(self, step: Step) -> bool:
        """Whether this step's weights and gradients get a digest at all."""
        if step.number != self._step:
            # The caller is another instrument, which a failure here must not turn off.
            plan = self.probe.guard.run(self.name, self._plan, step)
            self._measured, self._detailed = plan or (True, True)
            self._step = step.number
        return self._measured

    def details(self, step: Step) -> bool:
        """Whether a measured step also logs each parameter's values."""
        return self.measures(step) and self._detailed

    def record_marks(self, step: Step, marks: Any) -> None:
        """Put as much of a measured step's gradient marks into its event as the budget allows."""
        event, changes = step.event, self._mark_changes
        if changes is None:
            if self._detailed:
                event.gradients = then(pack, marks)
        elif not step.is_written:
            event.gradients = then(partial(changes.packed, step.number, self._detailed), marks)
            if not self._detailed:
                event.gradients_digest = then(zlib.crc32, marks)

    @property
    def measures_stride(self) -> int:
        return self._logged["measures"][0]

    @property
    def norms_stride(self) -> int:
        """For gradient and update norms, which take a fraction of the bytes of the detail."""
        return self._norms_stride if self._logged is self._needed else 1

    def timing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work that a time budget thins."""
        return self._timer.span() if self._timer else _UNTIMED

    def _plan(self, step: Step) -> tuple[bool, bool]:
        now, number = self.clock(), step.number
        if self._stopwatch is not None:
            self._report_cost(step, now - self._stepped, self._stopwatch.lap())
        if self._step < 0:
            self._choose_time_budget(step.parameters)
        elif self._timer is not None:
            self._timer.lap(now - self._stepped)
        self._stepped = now
        if number <= FULL_STEPS:
            self._reviewed = now
            return True, True
        is_due = number & (number - 1) == 0 or now - self._reviewed >= REVIEW_S or not self._size
        if self._length is not None:
            by_length = self._length.at(number, step.rows, self._placements)
            is_due, self._by_length = is_due or by_length != self._by_length, by_length
        if is_due:
            self._choose_time_budget(step.parameters)
            self._review(now, step)
        (measures, _), (detail, _) = (strides := self._needed).values()
        if measures * detail > 1 and self._detail_is_wanted(now, number):
            measures = detail = 1
            strides = dict.fromkeys(strides, (1, "finding"))
        if strides is not self._logged:
            self._log_changes(number, strides)
        detailed = number % measures == 0 and number % detail == 0
        self._steps += 1
        self._details += detailed
        return number % measures == 0, detailed

    def _report_cost(self, step: Step, seconds: float, instruments: dict[str, float]) -> None:
        rounded = {name: round(spent, 7) for name, spent in instruments.items()}
        cost = CostEvent(step=self._step, seconds=round(seconds, 7), instruments=rounded)
        if self._step >= 1:
            cost.kernel = step.backend.kernel(step.parameters[0]) if step.parameters else None
            self.probe.emit_late(cost)

    def _choose_time_budget(self, parameters: list[Any]) -> None:
        """The user's; or by default one for as long as an accelerator has no kernel."""
        tensor = getattr(sys.modules.get("torch._tensor"), "Tensor", ())
        kinds = {(one.device, one.dtype) for one in parameters if isinstance(one, tensor)}
        kinds = {kind for kind in kinds if kind[0].type not in ("cpu", "meta")}
        share = self._settings.time_share
        if share == UNSET:
            self._without_kernel = min(filter(None, starmap(missing_kernel, kinds)), default=None)
            share = SHARE_WITHOUT_KERNEL if self._without_kernel else None
        if share is None:
            self._timer = None
        elif self._timer is None:
            self._timer = Timer(share, min((device for device, _ in kinds), key=str, default=None))

    def _review(self, now: float, step: Step) -> None:
        size, detail = max(self._size, self._log_size(), 1), (1, "disk")
        every = step.backend.min_stride(step.parameters)
        if self._timer is not None:
            self._timer.budget.review()
            every = max(every, self._timer.budget.stride)
        if self._disk is not None:
            if self._size:
                each, seconds = detail_bytes(len(step.rows)), now - self._reviewed
                self._disk.review(
                    seconds, size - self._size, each * self._details, each * self._steps
                )
            else:
                self._disk.spend(size)
            detail = (self._disk.stride, "disk")
        if self._usage is not None:
            stride = cap_stride(self._usage.fullness(size * self.probe.log.world_size))
            if stride > detail[0]:
                detail = (stride, "size_cap")
                self._warn_of_cap(stride)
        self._norms_stride = max(1, detail[0] // NORMS_PER_DETAIL)
        is_only_long = self._by_length > 1 and every == detail[0] == 1
        self._mark_changes = (self._mark_changes or MarkChanges()) if is_only_long else None
        if self._length and self._length.replicas and self._by_length > detail[0]:
            detail = (self._by_length, "length")
            # Only one of the replicas records norms.
            needed = self._by_length / NORMS_PER_DETAIL / self._length.replicas
            self._norms_stride = max(self._norms_stride, stride_for(needed, 1))
        self._needed = {"measures": (every, "time"), "detail": detail}
        self._reviewed, self._size, self._steps, self._details = now, size, 0, 0

    def _warn_of_cap(self, stride: int) -> None:
        if self.probe.log.rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(
                "the data folder is near its size cap or its disk is nearly full, so each "
                f"parameter is now recorded at one step in {stride}. Divergence is still found. "
                f"`tracker prune` makes room, and {SIZE_CAP} sets the cap."
            )

    def _log_size(self) -> int:
        path = self.probe.log.path
        try:
            return os.stat(path).st_size if path else 0
        except OSError:
            return 0

    def _detail_is_wanted(self, now: float, number: int) -> bool:
        if now >= self._next_poll:
            self._next_poll = now + 1
            with contextlib.suppress(OSError):
                touched = os.stat(os.path.join(self._folder, DETAIL_WANTED))
                if touched.st_mtime_ns != self._alarm:
                    self._alarm = touched.st_mtime_ns
                    self._wanted_until = now + ALARM_S
                    self._wanted_through = number + ALARM_STEPS - 1
        return number <= self._wanted_through or now < self._wanted_until

    def _log_changes(self, number: int, strides: dict[str, tuple[int, str]]) -> None:
        for what, (every, reason) in strides.items():
            if (every, reason) != self._logged[what] and every * self._logged[what][0] > 1:
                event = ThinnedEvent(step=number, every=every, what=what, reason=reason)
                event.without_kernel = self._without_kernel if reason == "time" else None
                self.probe.emit_late(event)
        self._logged = strides


class KernelSelfTest(Instrument):
    """Gets the Triton kernels tested. Until they pass, a GPU has a time budget."""

    name = "kernel_proof"

    def after_update(self, step: Step) -> None:
        if step.number > 1:  # the job has taken the memory for its optimizer's state by now
            poll_self_tests()


class Timer:
    """Times the measuring of each step, on the device that does it.

    On a GPU the host's clock would miss the kernels, and count waits for the job's own.
    """

    clock = staticmethod(time.perf_counter)

    def __init__(self, share: float, device: Any) -> None:
        self.budget = TimeStride(share)
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._spans: list[Any] = []  # seconds, or a stream and two events on it
        self._steps: deque[tuple[float, list[Any]]] = deque(maxlen=MAX_STEPS_WAITING)

    @contextlib.contextmanager
    def span(self) -> Iterator[None]:
        if self._gpu is None:
            began = self.clock()
            yield
            self._spans.append(self.clock() - began)
        elif len(self._steps) < MAX_STEPS_WAITING:
            stream = sys.modules["torch"].cuda.current_stream(self._gpu)
            start = record_event(stream)
            yield
            self._spans.append((stream, start, record_event(stream)))
        else:
            yield

    def lap(self, seconds: float) -> None:
        """A step has taken `seconds`. The budget counts those that the device has now finished."""
        if len(self._steps) < MAX_STEPS_WAITING:
            self._steps.append((seconds, self._spans))
        self._spans = []
        while self._steps and all(map(_has_ended, self._steps[0][1])):
            seconds, spans = self._steps.popleft()
            self.budget.count(seconds, sum(map(_seconds, spans)))


def _has_ended(span: Any) -> bool:
    return isinstance(span, float) or bool(span[2].query())


def _seconds(span: Any) -> float:
    if isinstance(span, float):
        return span
    stream, start, end = span
    seconds: float = start.elapsed_time(end) / 1000
    recycle_event(start, stream)
    recycle_event(end, stream)
    return seconds
