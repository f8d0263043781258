"""Records how a process ends: its own exception, and its exit."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import Any, Callable, NoReturn

from ...instrument import Instrument
from ...journal import launched_place, parents_of_ranks
from ...like_importlib_bootstrap import surrounded
from ...trials import Trials
from ..script import Console, Metrics
from . import errors
from .calls import Calls
from .collectives import Collectives
from .exit_code import status_of, watch_exit_code
from .groups import Groups


class Endings(Instrument):
    name = "endings"

    def attach(self) -> None:
        self.on_fork()
        self._hook_interpreter()
        self.probe.when_imported(self, "multiprocessing.process", self._hook_children)
        self.probe.when_imported(self, "torch", self._hook_torch)

    def on_fork(self) -> None:
        self._code = 0
        self._failed = self._dismissed = self._has_ended = False

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        self.probe.guard.run(self.name, action, *args)

    def _hook_interpreter(self) -> None:
        report = sys.excepthook

        def excepthook(kind: Any, error: Any, trace: Any) -> None:
            # Libraries also call the hook to print an error that they go on from.
            if not hasattr(sys, "ps1") and _is_outermost(trace):
                self._guarded(self.fail, error)
            self._guarded(errors.drop_probe_frames, error)
            report(kind, error, trace)

        sys.excepthook = excepthook
        sys.exit = _Exit(sys.exit, functools.partial(self._guarded, self._exiting))
        watch_exit_code(functools.partial(self._guarded, self._exits_with))
        os._exit = _ExitAtOnce(os._exit, functools.partial(self._guarded, self._vanishing))

    def _vanishing(self, code: Any) -> None:
        """A watchdog may call `os._exit` in a job that is stuck, so nothing here may wait."""
        self.probe.tell("catch_up")
        if self.probe.journal.is_open and not self._has_ended and isinstance(code, int):
            self.probe.flush()
            for kind in (Trials, Metrics, Console):
                self.probe.guard.run(kind.name, self.probe.instrument(kind).on_exit)
            self.probe.emit("exit", code=code & 0xFF)

    def _exiting(self, stop: SystemExit) -> None:
        if status_of(stop.code) and self.probe.journal.is_open:
            self._suspect(stop.__context__)

    def _exits_with(self, code: Any) -> None:
        self._code = status_of(code)

    def dismiss(self) -> None:
        """The process has done its work, and whoever started it will end it in its own way."""
        self._dismissed = True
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
            if self.probe.journal.is_open:
                self._code = code
                atexit.unregister(self.probe.close)
                self.probe.close()
            return code

        module.BaseProcess._bootstrap = watched

    def _child_failed(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            if self.probe.journal.is_open:
                self.fail(error)
        # `mp.spawn` catches a rank's exception, and exits from the handler.
        elif status_of(error.code) and isinstance(error.__context__, Exception):
            self.fail(error.__context__)

    def _hook_torch(self, torch: Any) -> None:
        if torch.distributed.is_available():
            # Called by `destroy_process_group`, which in a `finally` block takes the peers down;
            # the launcher may then end this rank before its exception has reached the top.
            c10d = torch.distributed.distributed_c10d
            wrapper = self.probe.wrap(self, c10d, "destroy_process_group", before=self._leaving)
            torch.distributed.destroy_process_group = wrapper

    def _leaving(self, *args: Any, **kwargs: Any) -> None:
        self._suspect(sys.exc_info()[1])
        if self.probe.journal.rank is not None:
            self._count()

    def _suspect(self, error: BaseException | None) -> None:
        """An exception that is being handled, and counts only if the process then fails."""
        if isinstance(error, Exception) and self.probe.journal.is_open and not self._failed:
            self._write(error, handled=True)

    def fail(self, error: BaseException) -> None:
        self._code = -2 if isinstance(error, KeyboardInterrupt) else 1
        if self._failed or self.probe.journal.folder is None:
            return
        self._failed = True
        self.probe.tell("catch_up")
        self.probe.guard.run(Trials.name, self.probe.instrument(Trials).before_failure)
        # `mp.spawn` and others start the ranks from a process that may have a RANK too.
        if self.probe.journal.rank is None and launched_place() and not self._has_started_ranks():
            self.probe.take_rank()
        if self.probe.journal.is_open or not sys.modules.keys().isdisjoint(errors.LIBRARIES):
            self._write(error)
            self.probe.guard.run(Collectives.name, self.probe.instrument(Collectives).log_latest)

    def _has_started_ranks(self) -> bool:
        return os.getpid() in parents_of_ranks(str(self.probe.journal.folder))

    def _write(self, error: BaseException, **more: Any) -> None:
        self.probe.flush()
        step = {} if self.probe.journal.rank is None else {"step": self.probe.completed + 1}
        self.probe.emit("exception", **step, **errors.described(error), **more)
        if step:
            self._count()

    def _count(self) -> None:
        issued = self.probe.guard.run(Groups.name, self.probe.instrument(Groups).issued) or {}
        if issued := issued | self.probe.instrument(Calls).transferred:
            self.probe.emit("issued", issued=issued)

    def on_exit(self) -> None:
        self._has_ended = True
        # Set for an uncaught exception even where the script has replaced the excepthook.
        error = getattr(sys, "last_value", None)
        if error is not None and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            self.fail(error)
        if self.probe.journal.rank is not None:
            self._count()
        if not self._code and (finished := self.probe.instrument(Trials).finished):
            self._code, self._dismissed = finished, True
        if self.probe.journal.is_open:
            self.probe.emit(
                "exit", code=self._code, **{"dismissed": True} if self._dismissed else {}
            )


class _Exit:
    """Stands in for `sys.exit`. A function would turn into a method as a class's attribute."""

    def __init__(self, leave: Callable[[Any], NoReturn], see: Callable[[SystemExit], None]) -> None:
        functools.update_wrapper(self, leave)
        self._leave, self._see = leave, see

    def __call__(self, code: Any = None, /) -> NoReturn:
        try:
            self._leave(code)
        except SystemExit as stop:
            self._see(stop)
            stop.__traceback__ = None
            raise

    def __reduce__(self) -> str:
        return "exit"


class _ExitAtOnce:
    """Stands in for `os._exit`, which skips `atexit`."""

    def __init__(self, leave: Callable[[int], NoReturn], see: Callable[[int], None]) -> None:
        functools.update_wrapper(self, leave)
        self.__module__ = "os"  # where a pickle finds it
        self._leave, self._see = leave, see

    def __call__(self, status: int) -> NoReturn:
        try:
            self._see(status)
        finally:
            self._leave(status)

    def __reduce__(self) -> str:
        return "_exit"


def _is_outermost(trace: Any) -> bool:
    """Whether an exception has passed through the script's top level."""
    while trace is not None:
        frame = trace.tb_frame
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return True
        trace = trace.tb_next
    return False
