"""Describes an exception: its traceback, and what its frames and its type reveal."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

from ...masking import mask_printed
from ...models.registry import WRAPPER_NAMES, is_wrapper
from . import frames

LONGEST_MESSAGE = 1000
LONGEST_TRACEBACK = 20_000
MOST_NAMES = 32
LIBRARIES = ("torch", "oneflow")  # of tensors and modules

_ABOUT_DEVICES = re.compile(r"\b(device|placement)s?\b|Input type .* weight type", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PROBE_FRAME = re.compile(r'^  File "(.*)", line \d+, in .*\n(?:    .*\n)*', re.MULTILINE)


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}".splitlines()[0].rstrip(": ")[:300]


def _message(error: BaseException) -> str:
    try:
        text = _COLOUR.sub("", str(error)).strip()
        # Masked before it is cut, since a cut can halve a token.
        return mask_printed(text[: 2 * LONGEST_MESSAGE])[:LONGEST_MESSAGE]
    except Exception:  # the script's own `__str__`
        return ""


def described(error: BaseException) -> dict[str, Any]:
    """The fields of an `exception` event."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    text = _PROBE_FRAME.sub(lambda frame: "" if frames.is_probe(frame[1]) else frame[0], text)
    text = mask_printed(_COLOUR.sub("", text))
    if len(text) > LONGEST_TRACEBACK:
        text = f"{text[: LONGEST_TRACEBACK // 4]}\n...\n{text[-LONGEST_TRACEBACK // 2 :]}"
    walked = list(traceback.walk_tb(error.__traceback__))
    stack = [(frame.f_code.co_filename, line, "") for frame, line in reversed(walked)]
    fields: dict[str, Any] = {"error": type(error).__name__, "message": _message(error)}
    fields.update(site=frames.site(stack), traceback=text, children=_children(error))
    if _ABOUT_DEVICES.search(fields["message"]):
        fields.update(_split_module([frame.f_locals.get("self") for frame, _ in walked]))
    return {key: value for key, value in fields.items() if value}


def drop_probe_frames(error: BaseException) -> None:
    """Before Python 3.11, a frame cannot take itself out of a traceback."""
    chain, seen = [error], set()
    while chain:
        if id(error := chain.pop()) not in seen:
            seen.add(id(error))
            trace = error.__traceback__
            while trace is not None and (inner := trace.tb_next) is not None:
                if frames.is_probe(inner.tb_frame.f_code.co_filename):
                    trace.tb_next = inner.tb_next
                else:
                    trace = inner
            chain += [one for one in (error.__cause__, error.__context__) if one is not None]


def _children(error: Any) -> list[dict[str, int]]:
    """The processes whose failure a launcher reports, the first one first."""
    if not type(error).__module__.startswith("torch."):
        return []
    if type(error).__name__ == "ProcessExitedException":
        return [{"pid": error.pid, "code": error.exit_code}]
    if type(error).__name__ == "ChildFailedError":
        failures = sorted(error.failures.values(), key=lambda failure: failure.timestamp)
        return [{"pid": failure.pid, "code": failure.exitcode} for failure in failures]
    return []


def _split_module(callers: list[Any]) -> dict[str, Any]:
    """The innermost running module whose tensors are not all on one device."""
    base = tuple(sys.modules[name].nn.Module for name in LIBRARIES if name in sys.modules)
    running = [one for one in callers if issubclass(type(one), base) and not is_wrapper(one)]
    running = [module for module in running if "_modules" in vars(module)]
    for module in reversed(running):
        path = next(
            name for outer in running for name, one in outer.named_modules() if one is module
        )
        devices: dict[str, list[str]] = {}
        for name, tensor in (*module.named_parameters(path), *module.named_buffers(path)):
            devices.setdefault(_home(tensor), []).append(_unwrapped(name))
        if len(devices) > 1:
            homes = [_home(parameter) for parameter in running[0].parameters()]
            order = sorted(devices, key=homes.count)  # the odd one out comes first
            return {
                "module": _unwrapped(path) or type(module).__name__,
                "devices": {device: devices[device][:MOST_NAMES] for device in order},
            }
    return {}


def _home(tensor: Any) -> str:
    if getattr(tensor, "is_global", False):  # OneFlow's tensors that span ranks
        return f"{tensor.placement.type} ranks {tensor.placement.ranks.tolist()}"
    return str(tensor.device)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
