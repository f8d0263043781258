"""Hugging Face's Trainer and Accelerate: metrics, hyperparameters and the Trainer's own steps."""

from __future__ import annotations

from typing import Any

from ..instruments.script.metrics import Metrics
from ..instruments.script.values import number
from .adapter import TrainerAdapter


class Transformers(TrainerAdapter):
    name = "transformers"
    modules = ("transformers.trainer_callback",)
    _state: Any = None  # of the Trainer that is training; it holds no tensor

    def hook(self, module: Any) -> None:
        self.probe.wrap_plain(self, module.CallbackHandler, "on_train_begin", self._beginning)
        self.probe.wrap_plain(self, module.CallbackHandler, "on_train_end", self._ending)
        self.probe.wrap_plain(self, module.CallbackHandler, "on_log", self._logging)

    def _beginning(self, handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._state = state
        if state.is_world_process_zero:
            # Older versions fill in the output folder for a name.
            name = None if args.run_name == args.output_dir else args.run_name
            self.describe(_hyperparameters(args, handler.model), name=name)

    def _ending(self, *_: Any, **__: Any) -> None:
        self._state = None

    def steps_done(self) -> int | None:
        return None if self._state is None else int(self._state.global_step)

    def _logging(
        self, handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            self.record(logs, state.global_step)
            duplicates = self.probe.instrument(Metrics).deduplicate()
            for key, value in logs.items():
                if isinstance(value, (int, float)):
                    duplicates.expect(_for_boards(key), number(value), state.global_step, self.name)


def _hyperparameters(args: Any, model: Any) -> dict[str, Any]:
    config: Any = getattr(model, "config", None)
    return {**(config.to_dict() if hasattr(config, "to_dict") else {}), **args.to_dict()}


def _for_boards(key: str) -> str:
    """The name under which the Trainer passes a value on to TensorBoard and W&B."""
    stage, _, rest = key.partition("_")
    return f"{stage}/{rest}" if stage in ("eval", "test") and rest else f"train/{key}"


class Accelerate(TrainerAdapter):
    name = "accelerate"
    modules = ("accelerate.accelerator",)

    def hook(self, module: Any) -> None:
        self.probe.wrap_plain(self, module.Accelerator, "init_trackers", self._configured)
        self.probe.wrap_plain(self, module.Accelerator, "log", self._logging)

    def _configured(
        self, accelerator: Any, project_name: str, config: Any = None, init_kwargs: Any = None,
        **_: Any,
    ) -> None:  # fmt: skip
        if accelerator.is_main_process:
            options = init_kwargs or {}
            name = (options.get("tracker") or options.get("wandb") or {}).get("name")
            self.describe(config, name=name, project=project_name)

    def _logging(self, accelerator: Any, values: Any, step: Any = None, *_: Any, **__: Any) -> None:
        if accelerator.is_main_process:
            self.record(values, step)
