"""Splits each step's time into the rank's own phases and its waits for other ranks."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from ... import stacks
from ...core import Instrument, Probe, Step
from ..training.samplers import batch_count
from .gpu_timeline import GpuTimeline
from .spent import BACKWARD, DATA, FORWARD, OPTIMIZER, WAITING, Spent

SHORTEST_S = 0.02  # in a shorter step, no one waits long
GPU_SEARCH_STEPS = 8
# Where this share of a step went to waiting for a core, the next one's waits are timed apart.
BUSY_SHARE, MAX_TIMED_WAITS = 0.01, 16
_FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"


class Phases(Instrument):
    name = "phases"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.activity = 0  # batches and backward passes
        self.exhausted = False  # the last DataLoader has no more batches
        # On a GPU, the pass runs in a thread whose stack has nothing of the script.
        self.backward_caller: stacks.Location | None = None
        self._batches = 0
        self.began = False  # the step in progress has had a batch or a backward pass
        self._length: int | None = None
        self._hook_handle: Any = None
        self._nodes = 0  # that autograd had made when the phase began
        self._watch_backward = self._in_closure = False
        self.on_rank()

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)
        self.probe.when_imported(self, _FUNCTIONAL_COLLECTIVES, self._hook_functional)

    def on_rank(self) -> None:
        self.thread = threading.get_ident()  # the one that trains
        self._phase = self._before_wait = FORWARD
        self._since = time.perf_counter()
        self._spent = Spent()
        self._cpu_times = _cpu_times()
        self._queued_in_waits: float | None = None  # unless they are not being timed
        self._waits = 0
        self.timeline: GpuTimeline | None = None  # of the GPU that it trains on

    def on_fork(self) -> None:
        self.timeline = None

    def _hook(self, torch: Any) -> None:
        self._task_id = torch._C._current_graph_task_id
        self._engine = torch.autograd.Variable._execution_engine
        self._on_first_node = self.probe.listener(self, self._queue_mark)
        self._on_last_node = self.probe.listener(self, self._ending_backward)
        self._count_nodes = torch._C._autograd._get_sequence_nr
        # FSDP and others run their collectives on side streams, and wait for them like this.
        stream = torch.cuda.Stream
        self.probe.wrap(self, stream, "wait_event", self._stream_waits, self._stream_waited)
        loading = torch.utils.data.dataloader._BaseDataLoaderIter
        self.probe.wrap_method(self, loading, "__next__", self._loading, self._loaded)
        ddp = torch.nn.parallel.DistributedDataParallel
        self._waits_in(ddp, "_distributed_broadcast_coalesced")

    def _hook_functional(self, module: Any) -> None:
        for name in ("trigger_wait", "wait"):
            self._waits_in(module.AsyncCollectiveTensor, name)

    def _waits_in(self, holder: type, name: str) -> None:
        if name in vars(holder):
            self.probe.wrap(self, holder, name, self.begin_wait, self.end_wait)

    def _enter(self, phase: int, ends_step: bool = False) -> bool:
        """Whether the last held a forward pass: evaluation and logging add no node to a graph."""
        if threading.get_ident() != self.thread:
            return False
        self._enter_on_host(phase)
        before, self._nodes = self._nodes, self._count_nodes()
        was_forward = phase == BACKWARD or self._nodes != before
        self._spent.settle(was_forward)
        if self.timeline is not None and not ends_step:
            self.timeline.enter(phase, was_forward)
        return was_forward

    def _enter_on_host(self, phase: int) -> None:
        now = time.perf_counter()
        self._spent.times[self._phase] += now - self._since
        if self._queued_in_waits is not None and WAITING in (phase, self._phase):
            self._waits += phase == WAITING
            self._queued_in_waits += _cpu_times()[1] * (-1 if phase == WAITING else 1)
            if self._waits > MAX_TIMED_WAITS:
                self._queued_in_waits = None
        self._phase, self._since = phase, now

    def begin_wait(self, *args: Any, **kwargs: Any) -> None:
        if self._phase != WAITING and threading.get_ident() == self.thread:
            self._before_wait = self._phase
            self._enter_on_host(WAITING)
        if self.timeline is not None and self._is_training():
            self.timeline.begin_wait()

    def end_wait(self, *args: Any, **kwargs: Any) -> None:
        if self._phase == WAITING and threading.get_ident() == self.thread:
            self._enter_on_host(self._before_wait)
        if self.timeline is not None and self._is_training():
            self.timeline.end_wait()

    def _is_training(self) -> bool:
        """A GPU's backward pass runs in a thread of its own."""
        return threading.get_ident() == self.thread or self._task_id() != -1

    def _stream_waits(self, stream: Any, *args: Any, **kwargs: Any) -> None:
        if self.timeline is not None and self.timeline.is_on(stream) and self._is_training():
            self.timeline.begin_wait()

    def _stream_waited(self, _: None, stream: Any, *args: Any, **kwargs: Any) -> None:
        if self.timeline is not None and self.timeline.is_on(stream) and self._is_training():
            self.timeline.end_wait()

    def _loading(self, iterator: Any, *_: Any) -> None:
        self._enter(DATA)
        self._batches = iterator._num_yielded
        if not self._batches:
            self._length = batch_count(iterator)

    def _loaded(self, iterator: Any, batch: Any) -> None:
        self._enter(FORWARD)
        drawn = iterator._num_yielded > self._batches
        self._batches = iterator._num_yielded
        has_stopped = sys.exc_info()[0] is StopIteration
        self.exhausted = self._batches == self._length or (not drawn and has_stopped)
        self.began = self.began or drawn
        self.activity += drawn

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        self.thread, self.began = threading.get_ident(), True
        self.activity += 1
        self._enter(BACKWARD)
        if self.timeline is not None and self._watch_backward:
            self.backward_caller = stacks.caller(sys._getframe())[0]
        node = getattr(roots[0], "grad_fn", None) if self._watch_backward and roots else None
        if node is not None and (roots[0].is_cpu or self.timeline) and not _compiles_backward():
            self._hook_handle = node.register_prehook(self._on_first_node)

    def _queue_mark(self, *_: Any) -> None:
        """DDP waits in a callback that ends the pass. This one is queued, and runs, before it."""
        self._engine.queue_callback(self._on_last_node)

    def _ending_backward(self) -> None:
        if self.timeline is None:
            self.begin_wait()
        else:
            self.timeline.begin_wait(always=True)

    def after_backward(self) -> None:
        if self._hook_handle is not None:
            self._hook_handle.remove()
            self._hook_handle = None
        self._enter(OPTIMIZER if self._in_closure else FORWARD)

    def before_update(self, step: Step) -> None:
        self._in_closure = step.has_closure
        if not step.has_closure:  # which has the forward pass still to come
            self._enter(OPTIMIZER)

    def after_update(self, step: Step) -> None:
        self.thread, self.began, self._in_closure = threading.get_ident(), False, False
        if step.updates:
            self._enter(FORWARD)
            return
        was_forward = self._enter(FORWARD, ends_step=True)
        if self.timeline is not None or step.number <= GPU_SEARCH_STEPS:
            self._follow_gpu(step)
        self._watch_backward = has_peers = self.probe.log.world_size > 1
        spent, self._spent = self._spent, Spent()
        if self.timeline is not None:
            timed = self.timeline.end_step(step.number, was_forward)
            step.event.device_phases = [[n, *own.microseconds(1e3)] for n, own in timed] or ()
            long = ((n, own.times) for n, own in timed if sum(own.times) >= 1000 * SHORTEST_S)
            step.event.device_spent = [[n, *map(round, own)] for n, own in long if has_peers] or ()
            return
        if step.number > 1:  # nothing marks where the first begins
            step.event.phases = spent.microseconds(1e6)
        if has_peers:
            self._add_cpu_times(step, spent.times)

    def _add_cpu_times(self, step: Step, spent: list[float]) -> None:
        in_waits, self._queued_in_waits = self._queued_in_waits, None
        self._waits = 0
        if sum(spent) >= SHORTEST_S:
            before, self._cpu_times = self._cpu_times, _cpu_times()
            running, queued = (new - old for new, old in zip(self._cpu_times, before))
            parts = [*spent, running, queued]
            if in_waits is not None:
                parts.append(min(queued, max(0.0, queued - in_waits)))
            if queued >= BUSY_SHARE * sum(spent):
                self._queued_in_waits = 0.0
            step.event.spent = [round(1000 * part) for part in parts]

    def _follow_gpu(self, step: Step) -> None:
        if self.timeline is None and step.number <= GPU_SEARCH_STEPS:
            on_gpu = (one.device for one in step.parameters if getattr(one, "is_cuda", False))
            if (device := next(on_gpu, None)) is not None:
                self.timeline = GpuTimeline(device)
        self.follow_stream()

    on_baseline = _follow_gpu

    def follow_stream(self) -> None:
        """The stream that is current in the thread that trains is the one to time."""
        timeline = self.timeline
        if timeline and threading.get_ident() == self.thread and not timeline.is_current():
            timeline.follow_current_stream()


def _cpu_times() -> list[float]:
    """This thread's seconds on a core, and ready to run with no core free."""
    try:
        file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            running, queued = map(int, os.read(file, 128).split()[:2])
        finally:
            os.close(file)
    except (OSError, ValueError):
        running = queued = 0
    return [running / 1e9 or time.thread_time(), queued / 1e9]


def _compiles_backward() -> bool:
    """Compiled autograd would trace a hook into its graph."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
