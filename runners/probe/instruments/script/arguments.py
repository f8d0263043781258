"""Takes the settings that a script parses, with argparse, click or Hydra, for its config.

A job also starts launchers, compilers and other tools that parse arguments. So the settings are
kept until the process turns out to be rank 0, or describes the run itself.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
import re
import sys
import weakref
from typing import Any, Callable

from ...attempts import is_the_command
from ...core import Instrument, Probe, Step
from ...masking import remember
from ...stacks import is_own, is_probe
from ...trials.instrument import Trials
from .description import DescriptionWriter
from .values import abridged, plain

# These parse arguments of their own in the script's process, or in its parent.
_LAUNCHERS = (
    *("torch.", "accelerate.", "deepspeed.", "oneflow.", "colossalai.cli.", "horovod.runner."),
    *("lightning.fabric.cli.", "lightning_fabric.cli.", "torchx.", "ray.", "submitit.", "hydra."),
    *("traitlets.", "IPython.", "ipykernel.", "papermill.", "debugpy.", "pdb.", "_pytest."),
    *("unittest.", "viztracer.", "memray.", "scalene.", "wandb.", "mlflow.", "tracker.cli."),
)
_FROM_THE_LAUNCHER = "local_rank"
_INHERITED = "_tracker_arguments"  # an attribute of a `multiprocessing.Process`
# The job's own Hydra resolver may draw a random number or count its calls, so it stays as text.
_RESOLVER = re.compile(r"\$\{\s*(?!oc\.(?:env|select|decode|dict\.\w+)\s*:)[^{}:]+:")


class Arguments(Instrument):
    name = "arguments"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._parsed: dict[str, Any] = {}
        self._namespace: Any = None  # weak, since scripts hang models on it
        self._in_namespace: list[str] = []
        self._is_users = False  # the user's own file parsed them

    def attach(self) -> None:
        self.probe.instrument(DescriptionWriter).arguments = self._settings
        wrap = functools.partial(self.probe.wrap_plain, self)
        hooks: dict[str, Callable[[Any], None]] = {
            "argparse": self._hook_argparse,
            "click.core": lambda m: wrap(m.Command, "invoke", before=self._invoking),
            "typer._click.core": lambda m: wrap(m.Command, "invoke", before=self._invoking),
            "hydra.core.utils": lambda m: wrap(m, "run_job", before=self._job_starting),
            "hydra.compose": lambda m: wrap(m, "compose", after=self._composed),
            "multiprocessing.process": lambda m: wrap(m.BaseProcess, "start", self._starting),
        }
        for module, hook in hooks.items():
            self.probe.when_imported(self, module, hook)

    def _hook_argparse(self, module: Any) -> None:
        for method in ("parse_known_args", "parse_known_intermixed_args"):
            self.probe.wrap_plain(self, module.ArgumentParser, method, after=self._argparsed)

    def _argparsed(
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
        self._take(settings, is_own(frame.f_globals.get("__file__") or ""))

    def _invoking(self, command: Any, ctx: Any) -> None:
        home = getattr(inspect.unwrap(command.callback), "__globals__", None)
        if home is not None and not _is_launcher(home):
            self._take(ctx.params, is_own(home.get("__file__") or ""))

    def _job_starting(self, task_function: Any, config: Any, *more: Any, **options: Any) -> None:
        self.probe.guard.run(Trials.name, self.probe.instrument(Trials).announce)
        self._parsed = {}
        self._take(_hydra_settings(config), is_users=True)

    def _composed(self, config: Any, /, *args: Any, **options: Any) -> None:
        self._take(_hydra_settings(config), is_users=True)

    def _take(self, settings: dict[str, Any], is_users: bool) -> None:
        settings = plain({key: _setting(value) for key, value in settings.items()})
        settings.pop(_FROM_THE_LAUNCHER, None)
        remember(settings)
        self._parsed = {**self._parsed, **settings}
        self._is_users |= is_users
        if self.probe.log.rank is not None and not self.probe.completed:
            self.on_rank()

    def _starting(self, process: Any) -> None:
        """A spawned rank is given its arguments ready parsed; these travel along with them."""
        if settings := self._settings():
            setattr(process, _INHERITED, settings)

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
        inherited = getattr(processes and processes.current_process(), _INHERITED, {})
        return {**inherited, **self._parsed}

    def on_rank(self) -> None:
        writer = self.probe.instrument(DescriptionWriter)
        if not writer.expects_init:
            writer.write_arguments()

    def on_baseline(self, step: Step) -> None:
        self.probe.instrument(DescriptionWriter).write_arguments()

    def on_exit(self) -> None:
        """A script that never came to train, or whose ranks run elsewhere."""
        writer, log = self.probe.instrument(DescriptionWriter), self.probe.log
        if log.rank is not None and writer.expects_init and not writer.has_arguments():
            writer.write_arguments()
        elif self._is_users and log.rank is None and log.folder is not None:
            is_the_script = log.is_open or is_the_command(log.folder)
            if is_the_script and not writer.has_arguments():
                writer.write_arguments()


def _is_parsing(frame: Any) -> bool:
    return is_probe(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "argparse"


def _is_launcher(home: dict[str, Any]) -> bool:
    """`home`: the globals of a module."""
    # A module that is run by its path, as Ray's worker is, has no name.
    installed = (home.get("__file__") or "").partition(f"-packages{os.sep}")[2]
    name = getattr(home.get("__spec__"), "name", None) or installed.replace(os.sep, ".")
    return f"{name}.".startswith(_LAUNCHERS)


def _setting(value: Any) -> Any:
    return getattr(value, "name", None) if isinstance(value, io.IOBase) else abridged(value)


def _is_simple(value: Any) -> bool:
    """A name that the script has replaced by the thing itself, such as a data set, stays."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(item is None or isinstance(item, (int, float, str, os.PathLike)) for item in items)


def _hydra_settings(config: Any) -> dict[str, Any]:
    """With references such as `${model.width}` filled in, but none of the job's code run."""
    omegaconf = sys.modules["omegaconf"].OmegaConf
    written = omegaconf.to_container(config, resolve=False)
    written.pop("hydra", None)
    copy = omegaconf.create(_escaped(written), flags={"allow_objects": True})
    return {str(key): _resolved(copy, key, value) for key, value in written.items()}


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, str) and _RESOLVER.search(value):
        return re.sub(r"\\*\$\{", r"\\${", value)
    return value


def _resolved(parent: Any, key: Any, written: Any) -> Any:
    omegaconf = sys.modules["omegaconf"].OmegaConf
    try:
        node = parent[key]
        if isinstance(written, dict):
            return {name: _resolved(node, name, item) for name, item in written.items()}
        if isinstance(written, list):
            return [_resolved(node, index, item) for index, item in enumerate(written)]
        return omegaconf.to_container(node, resolve=True) if omegaconf.is_config(node) else node
    except sys.modules["omegaconf.errors"].OmegaConfBaseException:  # `???`, or a dead reference
        return written
