"""Shows `CheckpointFiles` the saves and loads of `torch.distributed.checkpoint`.

Its private functions are hooked where they exist: only there is a `Stateful` object a state dict.
"""

from __future__ import annotations

import os
from typing import Any, Callable

from ...core import Instrument

_PACKAGE = "torch.distributed.checkpoint"


class DistributedCheckpoints:
    def __init__(
        self, owner: Instrument, saved: Callable[..., None], loaded: Callable[..., None]
    ) -> None:
        self._owner, self._saved, self._loaded = owner, saved, loaded
        self._staging: Any = None  # the folder of an `async_save` that is yet to be recorded
        self._recorded: list[str] = []  # the folders that its threads will write
        owner.probe.when_imported(owner, f"{_PACKAGE}.state_dict_saver", self._hook_saver)
        owner.probe.when_imported(owner, f"{_PACKAGE}.state_dict_loader", self._hook_loader)

    def _hook_saver(self, module: Any) -> None:
        wrap, owner = self._owner.probe.wrap, self._owner
        wrap(owner, module, _innermost(module, "save_state_dict"), after=self._written)
        if hasattr(module, "async_save"):
            wrap(owner, module, "async_save", self._async_begins, self._staged_anyhow)
        if hasattr(module, "_stateful_to_state_dict"):
            wrap(owner, module, "_stateful_to_state_dict", after=self._staged)

    def _hook_loader(self, module: Any) -> None:
        name = _innermost(module, "load_state_dict")
        self._owner.probe.wrap(self._owner, module, name, after=self._read)

    def _written(self, _: Any, state_dict: Any, storage_writer: Any, *a: Any, **k: Any) -> None:
        if (folder := _folder(storage_writer)) in self._recorded:
            self._recorded.remove(folder)
        else:
            self._saved(state_dict, folder, distributed=True)

    def _read(self, _: Any, state_dict: Any, storage_reader: Any, *a: Any, **k: Any) -> None:
        self._loaded(state_dict, _folder(storage_reader), distributed=True)

    def _async_begins(self, *args: Any, **kwargs: Any) -> None:
        """It is recorded now, at its own step, not when a thread or a process has written it."""
        self._staging = kwargs.get("checkpoint_id") or _folder(kwargs.get("storage_writer"))

    def _staged(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        folder, self._staging = self._staging, None
        if folder:
            self._recorded = [*self._recorded[-15:], _normal(folder)]
            self._saved(state_dict, folder, distributed=True)

    def _staged_anyhow(self, _: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        self._staged(state_dict)


def _innermost(module: Any, name: str) -> str:
    return f"_{name}" if hasattr(module, f"_{name}") else name


def _folder(storage: Any) -> Any:
    path = getattr(storage, "path", None)
    return path and _normal(path)


def _normal(path: Any) -> str:
    return str(path) if "://" in str(path) else os.path.normpath(str(path))
