"""Ray: gets the probe into its workers, and records what they report and how they end."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from .. import variables
from ..instruments.checkpoints.driver import Driver
from ..instruments.exits import Exits
from .adapter import TrainerAdapter

_DRIVER_MODE = 0
_CLUSTERS_PATH = "${PYTHONPATH}"  # Ray fills it in on the worker's node
# A job's variables show in Ray's dashboard and logs, and a webhook's address is a secret.
_NOT_PASSED_ON = (variables.RANK_TAKEN, variables.NOTIFY, "TRACKER_WEBHOOK")


class Ray(TrainerAdapter):
    name = "ray"
    modules = (
        "ray",
        "ray.train",
        "ray.train.torch",
        "ray.train.v2._internal.execution.worker_group.thread_runner",
        "ray_lightning.launchers.ray_launcher",
    )
    _is_driver = False

    def hook(self, module: Any) -> None:
        name, wrap = module.__name__, partial(self.probe.wrap_plain, self)
        if name == "ray":
            if hasattr(module, "actor"):  # a folder of that name imports as an empty package
                wrap(sys.modules["ray._private.worker"], "connect", self._connecting)
                wrap(module.actor.ActorClass, "_remote", self._actor_starting)
        elif name == "ray.train":
            wrap(module, "report", self._reporting)
        elif name == "ray.train.torch":
            wrap(module.TorchTrainer, "fit", self._fitting)
            wrap(module.config, "_shutdown_torch", after=self._leave)
        elif name.endswith("thread_runner"):
            wrap(module, "construct_user_exception_with_traceback", self._failing)
        else:
            wrap(module.RayLauncher, "_wrapping_function", after=self._leave, failed=self._failing)

    def _connecting(self, node: Any, *args: Any, mode: int = 1, **options: Any) -> None:
        self._is_driver = mode == _DRIVER_MODE
        job = options.get("job_config")
        if not self._is_driver or job is None or self.probe.log.folder is None:
            return
        environment = dict(job.runtime_env or {})
        own = environment.get("env_vars") or {}
        # A cluster that this process has started has its variables already.
        if not node.head or "PYTHONPATH" in own:
            job.set_runtime_env({**environment, "env_vars": _recording(own)})

    def _actor_starting(self, *args: Any, **kwargs: Any) -> None:
        if self._is_driver:
            self.probe.guard.run(Driver.name, self.probe.instrument(Driver).worker_starting)

    def _fitting(self, trainer: Any) -> None:
        settings = vars(trainer).get("train_loop_config") or vars(trainer).get("_train_loop_config")
        self.describe(settings)

    def _reporting(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        self.record(metrics)

    def _failing(self, error: BaseException, *args: Any, **kwargs: Any) -> None:
        if isinstance(error, Exception):
            self.probe.instrument(Exits).fail(error)

    def _leave(self, *args: Any, **kwargs: Any) -> None:
        """Ray kills a worker that is done, which would look like a crash or a hang."""
        if self.probe.log.rank is not None:
            self.probe.instrument(Exits).dismiss()


def _recording(own: dict[str, str]) -> dict[str, str]:
    """A job's variables for its workers, with what loads the probe there."""
    ours = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TRACKER_") and name not in _NOT_PASSED_ON
    }
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    probes = [entry for entry in entries if os.path.isdir(os.path.join(entry, variables.PACKAGE))]
    path = os.pathsep.join([*probes[:1], own.get("PYTHONPATH", _CLUSTERS_PATH)])
    return {**ours, **own, "PYTHONPATH": path}
