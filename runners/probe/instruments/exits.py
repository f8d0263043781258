"""Records how a process ends: its exception and exit code, or the result that it gives a pool."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import sys
import traceback
from typing import Any, Callable, NoReturn

from .. import stacks
from ..builtin_wrapper import replace_builtin
from ..core import Instrument
from ..events import ExitEvent, IssuedEvent
from ..hooks.like_importlib_bootstrap import surrounded
from ..process_log import launcher_rank, parents_of_ranks
from ..trials.instrument import Trials
from . import exceptions
from .collectives.calls import Calls
from .collectives.history import CollectiveHistory
from .heartbeat import Heartbeat
from .script.console import Console
from .script.metrics import Metrics

_EXECUTORS = ("concurrent.futures.process", "joblib.externals.loky.process_executor")


class Exits(Instrument):
    name = "endings"

    def attach(self) -> None:
        self.on_fork()
        self._side_runs = self.probe.instrument(Trials).side_runs
        self._hook_interpreter()
        self.probe.when_imported(self, "multiprocessing.process", self._hook_children)
        self.probe.when_imported(self, "torch", self._hook_torch)

    def on_fork(self) -> None:
        self._code = 0
        self._failed = self._dismissed = self._has_ended = False

    def _guarded(self, action: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.probe.guard.run(self.name, action, *args, **kwargs)

    def _hook_interpreter(self) -> None:
        report, os_exit = sys.excepthook, os._exit

        def excepthook(kind: Any, error: Any, trace: Any) -> None:
            # Libraries also call the hook to print an error that they go on from.
            if not hasattr(sys, "ps1") and _is_outermost(trace):
                self._guarded(self.fail, error)
            self._guarded(exceptions.drop_probe_frames, error)
            report(kind, error, trace)

        def exit_at_once(status: int) -> NoReturn:
            try:
                self._guarded(self._before_os_exit, status)
            finally:
                os_exit(status)

        sys.excepthook = excepthook
        exiting = functools.partial(self._guarded, self._sys_exit_raised)
        replace_builtin(sys, "exit", surrounded(sys.exit, failed=exiting))
        replace_builtin(os, "_exit", exit_at_once)  # which skips `atexit`
        _watch_exit_code(functools.partial(self._guarded, self._exits_with))

    def _before_os_exit(self, code: Any) -> None:
        """A watchdog may call `os._exit` in a job that is stuck, so nothing here may wait."""
        self.probe.tell("catch_up")
        if isinstance(code, int):
            self._side_runs.end(code & 0xFF, wait=False)
        if self.probe.log.is_open and not self._has_ended and isinstance(code, int):
            self.probe.flush()
            for kind in (Trials, Metrics, Console):
                self.probe.guard.run(kind.name, self.probe.instrument(kind).on_exit)
            self.probe.emit(ExitEvent(code=code & 0xFF))

    def _sys_exit_raised(self, stop: BaseException, *args: Any, **kwargs: Any) -> None:
        if isinstance(stop, SystemExit) and _exit_status(stop.code):
            self._log_handled(stop.__context__)

    def _exits_with(self, code: Any) -> None:
        self._code = _exit_status(code)

    def dismiss(self) -> None:
        """The process has done its work, and whoever started it will end it in its own way."""
        self._dismissed = True
        self._close()

    def _close(self) -> None:
        atexit.unregister(self.probe.close)
        self.probe.close()

    def _hook_children(self, module: Any) -> None:
        """A child of `multiprocessing` calls no excepthook, and a forked one skips `atexit`."""
        bootstrap = module.BaseProcess._bootstrap
        failed = functools.partial(self._guarded, self._child_failed)

        @functools.wraps(bootstrap)
        def watched(process: Any, *args: Any, **kwargs: Any) -> Any:
            process.run = surrounded(process.run, failed=failed)
            code = bootstrap(process, *args, **kwargs)
            if self.probe.log.is_open or self._side_runs:
                self._code = _exit_status(code)
                self._close()
            return code

        module.BaseProcess._bootstrap = watched

    def _child_failed(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            if self.probe.log.is_open:
                self.fail(error)
        # `mp.spawn` catches a rank's exception, and exits from the handler.
        elif _exit_status(error.code) and isinstance(error.__context__, Exception):
            self.fail(error.__context__)

    def _hook_torch(self, torch: Any) -> None:
        if torch.distributed.is_available():
            # Called by `destroy_process_group`, which in a `finally` block takes the peers down;
            # the launcher may then end this rank before its exception has reached the top.
            c10d = torch.distributed.distributed_c10d
            wrapper = self.probe.wrap(self, c10d, "destroy_process_group", self._before_destroy)
            torch.distributed.destroy_process_group = wrapper

    def _before_destroy(self, *args: Any, **kwargs: Any) -> None:
        self._log_handled(sys.exc_info()[1])
        self._log_counts()

    def _log_handled(self, error: BaseException | None) -> None:
        """An exception that is being handled, and counts only if the process then fails."""
        if isinstance(error, Exception) and self.probe.log.is_open and not self._failed:
            self._write(error, handled=True)

    def fail(self, error: BaseException) -> None:
        self._code = -2 if isinstance(error, KeyboardInterrupt) else 1
        log = self.probe.log
        if self._side_runs and not self._failed:
            self._side_runs.emit(exceptions.exception_event(error, None, False))
            self._failed = log.folder is None
        if self._failed or log.folder is None:
            return
        self._failed = True
        self.probe.tell("catch_up")
        self.probe.guard.run(Trials.name, self.probe.instrument(Trials).before_failure)
        # `mp.spawn` and others start the ranks from a process that may have a RANK too.
        if log.rank is None and launcher_rank() and os.getpid() not in parents_of_ranks(log.folder):
            self.probe.take_rank()
        if log.is_open or not sys.modules.keys().isdisjoint(exceptions.LIBRARIES):
            self._write(error)
            history = self.probe.instrument(CollectiveHistory)
            self.probe.guard.run(history.name, history.log_latest)

    def _write(self, error: BaseException, handled: bool = False) -> None:
        self.probe.flush()
        step = None if self.probe.log.rank is None else self.probe.completed + 1
        self.probe.emit(exceptions.exception_event(error, step, handled))
        self._log_counts()

    def _log_counts(self) -> None:
        if self.probe.log.rank is not None and (issued := self.probe.instrument(Calls).issued()):
            self.probe.emit(IssuedEvent(issued=issued))

    def on_exit(self) -> None:
        self._has_ended = True
        # Set for an uncaught exception even where the script has replaced the excepthook.
        error = getattr(sys, "last_value", None)
        if error is not None and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            self.fail(error)
        self._log_counts()
        self._side_runs.end(self._code, self._dismissed)
        if not self._code and (finished := self.probe.instrument(Trials).finished):
            self._code, self._dismissed = finished, True
        if self.probe.log.is_open:
            self.probe.emit(ExitEvent(code=self._code, dismissed=self._dismissed))


class PoolWorkers(Instrument):
    """A pool's worker that has sent its result is done: it then waits, until it is killed."""

    name = "pools"

    def attach(self) -> None:
        self._done: tuple[str | None, int] | None = None  # a log, and its steps by then
        self.probe.when_imported(self, "multiprocessing.queues", self._hook_pool)
        for name in _EXECUTORS:
            self.probe.when_imported(self, name, self._hook_executor)

    def _hook_pool(self, module: Any) -> None:
        self.probe.wrap_plain(self, module.SimpleQueue, "put", self._putting)

    def _hook_executor(self, module: Any) -> None:
        if hasattr(module, "_sendback_result"):
            self.probe.wrap_plain(self, module, "_sendback_result", self._sending)

    def _putting(self, queue: Any, obj: Any = None) -> None:
        if self._has_trained() and type(obj) is tuple and len(obj) == 3:
            file, _, function = stacks.walk(sys._getframe())[0]
            if function == "worker" and file.endswith("multiprocessing/pool.py"):
                self._finish(has_failed=not obj[2][0])

    def _sending(self, *args: Any, exception: Any = None, **kwargs: Any) -> None:
        if self._has_trained():
            self._finish(has_failed=exception is not None)

    def _has_trained(self) -> bool:
        log = self.probe.log
        is_alone = log.rank is not None and log.world_size == 1
        return is_alone and self._done != (log.path, self.probe.completed)

    def _finish(self, has_failed: bool) -> None:
        probe, trials = self.probe, self.probe.instrument(Trials)
        probe.tell("catch_up")
        probe.flush(wait=True)
        probe.guard.run(Metrics.name, probe.instrument(Metrics).write_summary)
        probe.guard.run(Heartbeat.name, probe.instrument(Heartbeat).on_exit)
        if has_failed:
            trials.finished = 1
        probe.emit(ExitEvent(code=trials.finished or 0, dismissed=True))
        self._done = probe.log.path, probe.completed


def _exit_status(code: Any) -> int:
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def _watch_exit_code(see: Callable[[Any], None]) -> None:
    """Python shows the code of an uncaught SystemExit to no hook, and not to `atexit`.

    But it reads the exception's `code` as it exits, with no Python code running.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    slot, own_frame = attributes["code"], sys._getframe  # globals are cleared at the very end

    def read(stop: SystemExit) -> Any:
        code = slot.__get__(stop)
        if own_frame().f_back is None:
            see(code)
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def _is_outermost(trace: Any) -> bool:
    """Whether an exception has passed through the script's top level."""
    scopes = ((f.f_code.co_name, f.f_globals.get("__name__")) for f, _ in traceback.walk_tb(trace))
    return ("<module>", "__main__") in scopes
