"""A Plotly figure as a run keeps it."""

from __future__ import annotations

import json
from typing import Any

from ...log import spell_non_finite
from ...masking import mask_printed


def figure_file(figure: dict[str, Any]) -> bytes:
    """Of Plotly's JSON data, with the secrets in its text masked."""
    return json.dumps(spell_non_finite(_masked(figure)), separators=(",", ":")).encode()


def _masked(value: Any, name: str = "") -> Any:
    # Packed numbers and pixels are base64, in which anything may look like a token.
    if isinstance(value, dict):
        return value if "bdata" in value else {k: _masked(v, str(k)) for k, v in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if isinstance(value, str) and not value.startswith("data:image/"):
        (value,) = mask_printed({name: value}).values()  # its name may say that it is a secret
    return value
