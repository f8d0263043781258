"""The parts of W&B that tracker lacks. Each says so once, and then does nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tracker.api.warning import warn_once

_ON_BOTH = {
    *("mark_preempting", "log_artifact", "use_artifact", "log_model", "use_model", "link_model"),
}
ON_MODULE = frozenset(
    {
        *_ON_BOTH,
        *("Artifact", "ArtifactTTL", "Graph", "Molecule", "Object3D", "EvalTable", "box3d"),
        *("plot_table", "sklearn", "tensorboard", "agent", "sweep", "controller"),
        *("teardown", "require", "ensure_configured"),
    }
)
ON_RUN = frozenset(
    {
        *_ON_BOTH,
        *("settings", "link_artifact", "upsert_artifact", "finish_artifact"),
        *("status", "display", "to_html", "pin_config_keys", "write_logs"),
    }
)


def warn_unsupported(what: str) -> None:
    warn_once(what, f"{what} is not supported and is ignored. The job goes on.")


class Unsupported:
    """Takes any call, attribute or item, as in `Artifact(...).add_file(...)`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **options: Any) -> Unsupported:
        warn_unsupported(self._name)
        return self

    def __getattr__(self, attribute: str) -> Unsupported:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return self

    def __getitem__(self, key: Any) -> Unsupported:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __enter__(self) -> Unsupported:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __or__(self, other: Any) -> Any:
        return Any  # `wandb.Table | None`, in an annotation

    __ror__ = __or__

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Unsupported) and value._name == self._name

    def __repr__(self) -> str:
        return f"<unsupported {self._name}>"


def module_attribute(name: str) -> Unsupported:
    if name not in ON_MODULE:
        raise AttributeError(f"module 'tracker' has no attribute {name!r}")
    return Unsupported(name)
