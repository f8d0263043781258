"""Takes the settings that a script parses, with argparse, click or Hydra, for its config.

A job also starts launchers, compilers and other tools that parse arguments. So the settings are
kept until the process turns out to be rank 0, or says something of the run itself.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import socket
import sys
import weakref
from typing import TYPE_CHECKING, Any

from ...instrument import Step
from ...log import host_in_name
from ...masking import remember
from ...trials import Trials
from .describer import Describer
from .following import Follower
from .hydra_configs import hydra_settings
from .values import abridged, plain

if TYPE_CHECKING:
    from ...core import Probe

# These parse arguments of their own in the script's process, or in its parent.
_LAUNCHERS = (
    *("torch.", "accelerate.", "deepspeed.", "oneflow.", "colossalai.cli.", "horovod.runner."),
    *("lightning.fabric.cli.", "lightning_fabric.cli.", "torchx.", "ray.", "submitit.", "hydra."),
    *("traitlets.", "IPython.", "ipykernel.", "papermill.", "debugpy.", "pdb.", "_pytest."),
    *("unittest.", "viztracer.", "memray.", "scalene.", "wandb.", "mlflow.", "tracker.cli."),
)
_FROM_THE_LAUNCHER = "local_rank"
_HANDED_ON = "_tracker_arguments"  # an attribute of a `multiprocessing.Process`


class Arguments(Follower):
    name = "arguments"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._parsed: dict[str, Any] = {}
        self._namespace: Any = None  # weak, since scripts hang models on it
        self._in_namespace: list[str] = []
        self._is_own = False  # the user's own file parsed them

    def attach(self) -> None:
        self.probe.instrument(Describer).arguments = self._settings
        for module, hook in {
            "argparse": self._follow_argparse,
            "click.core": self._follow_click,
            "typer._click.core": self._follow_click,
            "hydra.core.utils": self._follow_hydra,
            "hydra.compose": self._follow_compose,
            "multiprocessing.process": self._follow_processes,
        }.items():
            self.probe.when_imported(self, module, hook)

    def _follow_argparse(self, module: Any) -> None:
        for method in ("parse_known_args", "parse_known_intermixed_args"):
            self.follow(module.ArgumentParser, method, self._parsed_by_argparse)

    def _follow_click(self, module: Any) -> None:
        self.follow(module.Command, "invoke", before=self._invoking)

    def _follow_hydra(self, module: Any) -> None:
        self.follow(module, "run_job", before=self._job_starting)

    def _follow_compose(self, module: Any) -> None:
        self.follow(module, "compose", self._composed)

    def _follow_processes(self, module: Any) -> None:
        self.follow(module.BaseProcess, "start", before=self._starting)

    def _parsed_by_argparse(
        self, result: Any, parser: Any, args: Any = None, *more: Any, **options: Any
    ) -> None:
        frame: Any = sys._getframe()
        while frame.f_back is not None and _is_parsing(frame):
            frame = frame.f_back
        namespace = result[0]
        if _is_launcher(frame.f_globals) or not hasattr(namespace, "__dict__"):
            return
        settings = {key: value for key, value in vars(namespace).items() if key[:1] != "_"}
        if isinstance(args, (list, tuple)) and not args and sys.argv[1:]:
            # `parse_args([])` asks for the defaults, which the command line may have changed.
            settings = {key: settings[key] for key in settings if key not in self._parsed}
        else:
            with contextlib.suppress(TypeError):
                self._namespace, self._in_namespace = weakref.ref(namespace), list(settings)
        self._take(settings, _is_own(frame.f_globals))

    def _invoking(self, command: Any, ctx: Any) -> None:
        home = getattr(inspect.unwrap(command.callback), "__globals__", None)
        if home is not None and not _is_launcher(home):
            self._take(ctx.params, _is_own(home))

    def _job_starting(self, task_function: Any, config: Any, *more: Any, **options: Any) -> None:
        self.probe.guard.run(Trials.name, self.probe.instrument(Trials).announce)
        self._parsed = {}
        self._take(hydra_settings(config), is_own=True)

    def _composed(self, config: Any, /, *args: Any, **options: Any) -> None:
        self._take(hydra_settings(config), is_own=True)

    def _take(self, settings: dict[str, Any], is_own: bool) -> None:
        settings = plain({key: _setting(value) for key, value in settings.items()})
        settings.pop(_FROM_THE_LAUNCHER, None)
        remember(settings)
        self._parsed = {**self._parsed, **settings}
        self._is_own |= is_own
        if self.probe.journal.rank is not None and not self.probe.completed:
            self.on_rank()

    def _starting(self, process: Any) -> None:
        """A spawned rank is given its arguments ready parsed; these travel along with them."""
        if settings := self._settings():
            setattr(process, _HANDED_ON, settings)

    def _settings(self) -> dict[str, Any]:
        """As they are now: scripts fill in their arguments from files, or work some of them out."""
        if self.name in self.probe.guard.off:
            return {}
        if (namespace := self._namespace and self._namespace()) is not None:
            now = {key: getattr(namespace, key, ...) for key in self._in_namespace}
            self._parsed.update(
                (key, plain(abridged(value)))
                for key, value in now.items()
                if key in self._parsed and _is_simple(value)
            )
        processes = sys.modules.get("multiprocessing.process")
        inherited = getattr(processes and processes.current_process(), _HANDED_ON, {})
        return {**inherited, **self._parsed}

    def on_rank(self) -> None:
        self.probe.instrument(Describer).say_arguments()

    def on_baseline(self, step: Step) -> None:
        self.on_rank()

    def on_exit(self) -> None:
        """A script that never came to train, or whose ranks run elsewhere."""
        describer, journal = self.probe.instrument(Describer), self.probe.journal
        if self._is_own and journal.rank is None and journal.folder is not None:
            is_the_script = journal.is_open or _is_the_command(journal.folder)
            if is_the_script and not describer.has_arguments():
                describer.say_arguments()


def _is_parsing(frame: Any) -> bool:
    from ..waits.frames import is_probe  # that package imports this one

    return is_probe(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "argparse"


def _is_own(home: dict[str, Any]) -> bool:
    """`home`: the globals of a module."""
    from ..waits.frames import is_own

    return is_own(home.get("__file__") or "")


def _is_launcher(home: dict[str, Any]) -> bool:
    # A module that is run by its path, as Ray's worker is, has no name.
    installed = (home.get("__file__") or "").partition(f"-packages{os.sep}")[2]
    name = getattr(home.get("__spec__"), "name", None) or installed.replace(os.sep, ".")
    return f"{name}.".startswith(_LAUNCHERS)


def _is_the_command(folder: str) -> bool:
    """Whether the supervisor itself started this process."""
    supervisor = f"supervisor-{host_in_name(socket.gethostname())}-{os.getppid()}-"
    try:
        return any(name.startswith(supervisor) for name in os.listdir(folder))
    except OSError:
        return False


def _setting(value: Any) -> Any:
    return getattr(value, "name", None) if isinstance(value, io.IOBase) else abridged(value)


def _is_simple(value: Any) -> bool:
    """A name that the script has replaced by the thing itself, such as a data set, stays."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or isinstance(item, (int, float, str, os.PathLike)) for item in items)
