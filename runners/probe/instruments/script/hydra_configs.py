"""Reads a config of Hydra's without running any of the job's code."""

from __future__ import annotations

import re
import sys
from typing import Any

# A resolver of the job's own may draw a random number or count its calls, so it stays as text.
_RESOLVER = re.compile(r"\$\{\s*(?!oc\.(?:env|select|decode|dict\.\w+)\s*:)[^{}:]+:")


def hydra_settings(config: Any) -> dict[str, Any]:
    """Without Hydra's own part, and with references such as `${model.width}` filled in."""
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
