"""Describes an exception: its traceback, and what its frames and its type reveal."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

from .. import stacks
from ..events import ExceptionEvent, FailedChild
from ..masking import mask_printed
from ..models.registry import WRAPPER_NAMES, is_wrapper

MAX_MESSAGE = 1000
MAX_TRACEBACK = 20_000
MAX_NAMES = 32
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
        return mask_printed(text[: 2 * MAX_MESSAGE])[:MAX_MESSAGE]
    except Exception:  # the script's own `__str__`
        return ""


def exception_event(error: BaseException, step: int | None, handled: bool) -> ExceptionEvent:
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    text = _PROBE_FRAME.sub(lambda frame: "" if stacks.is_probe(frame[1]) else frame[0], text)
    text = mask_printed(_COLOUR.sub("", text))
    if len(text) > MAX_TRACEBACK:
        text = f"{text[: MAX_TRACEBACK // 4]}\n...\n{text[-MAX_TRACEBACK // 2 :]}"
    walked = list(traceback.walk_tb(error.__traceback__))
    stack = [(frame.f_code.co_filename, line, "") for frame, line in reversed(walked)]
    event = ExceptionEvent(
        step=step,
        error=type(error).__name__,
        message=_message(error),
        site=stacks.site(stack),
        traceback=text,
        children=_children(error) or (),
        handled=handled,
    )
    if _ABOUT_DEVICES.search(event.message):
        _add_split_module(event, [frame.f_locals.get("self") for frame, _ in walked])
    return event


def drop_probe_frames(error: BaseException) -> None:
    """Before Python 3.11, a frame cannot take itself out of a traceback."""
    chain, seen = [error], set()
    while chain:
        if id(error := chain.pop()) not in seen:
            seen.add(id(error))
            trace = error.__traceback__
            while trace is not None and (inner := trace.tb_next) is not None:
                if stacks.is_probe(inner.tb_frame.f_code.co_filename):
                    trace.tb_next = inner.tb_next
                else:
                    trace = inner
            chain += [one for one in (error.__cause__, error.__context__) if one is not None]


def _children(error: Any) -> list[FailedChild]:
    """The processes whose failure a launcher reports, the first one first."""
    if not type(error).__module__.startswith("torch."):
        return []
    if type(error).__name__ == "ProcessExitedException":
        return [FailedChild(pid=error.pid, code=error.exit_code)]
    if type(error).__name__ == "ChildFailedError":
        failures = sorted(error.failures.values(), key=lambda failure: failure.timestamp)
        return [FailedChild(pid=failure.pid, code=failure.exitcode) for failure in failures]
    return []


def _add_split_module(event: ExceptionEvent, callers: list[Any]) -> None:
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
            devices.setdefault(_device(tensor), []).append(_unwrapped(name))
        if len(devices) > 1:
            usual = [_device(parameter) for parameter in running[0].parameters()]
            order = sorted(devices, key=usual.count)  # the odd one out comes first
            event.module = _unwrapped(path) or type(module).__name__
            event.devices = {device: devices[device][:MAX_NAMES] for device in order}
            return


def _device(tensor: Any) -> str:
    if getattr(tensor, "is_global", False):  # OneFlow's tensors that span ranks
        return f"{tensor.placement.type} ranks {tensor.placement.ranks.tolist()}"
    return str(tensor.device)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
