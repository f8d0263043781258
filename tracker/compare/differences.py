"""What else differs between two runs: config, code, versions, optimizers and environment."""

import shlex
from collections.abc import Iterator
from typing import Any

from tracker.compare.optimizers import kinds
from tracker.compare.precision import Precision
from tracker.compare.recording import Recording
from tracker.compare.result import Difference


def differences(reference: Recording, candidate: Recording) -> tuple[Difference, ...]:
    ours, theirs = dict(_facts(reference)), dict(_facts(candidate))
    sections = list(dict.fromkeys(section for section, _ in ours | theirs))
    keys = sorted(ours | theirs, key=lambda key: sections.index(key[0]))
    return tuple(
        Difference(*key, ours.get(key), theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key)
    )


def _facts(run: Recording) -> Iterator[tuple[tuple[str, str], Any]]:
    told, logs = run.description, run.ranks.values()
    origin = told.provenance
    sections: dict[str, dict[str, Any]] = {
        "config": told.config,
        "code": {
            "command": shlex.join(told.command) or None,
            **{key: origin.get(key) for key in ("git_commit", "git_branch", "git_dirty")},
            **{name: digest[:12] for name, digest in origin.get("code", {}).items()},
        },
        "versions": {
            **{key: _all({log.header.get(key) for log in logs}) for key in ("python", "torch")},
            "platform": origin.get("platform"),
        },
        "optimizer": {"class": _all(kinds(run)), "lr": next(iter(run.curve("lr", 1)), None)},
        "environment": {
            "precision": Precision.of([run]).dtype if run.steps else None,
            "device": _all({log.device and log.device.partition(":")[0] for log in logs}),
            **origin.get("environment", {}),
        },
    }
    for section, values in sections.items():
        for key, value in _flattened(values, ""):
            yield (section, key), value


def _all(values: set[Any]) -> str | None:
    return ", ".join(sorted(filter(None, values))) or None


def _flattened(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
