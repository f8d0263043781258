"""Tells the user's code from libraries, and describes stacks without keeping a frame alive."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ... import variables
from ...masking import mask_printed

Place = tuple[str, int, str]  # file, line, function

MOST_FRAMES = 48
_PROBE = os.path.dirname(variables.__file__) + os.sep
_DIFFERENTIABLE = os.path.join("distributed", "nn", "functional.py")
_PASSING_ON = ("_c10d.py", "c10d_logger.py", "eval_frame.py")
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_probe(file: str) -> bool:
    return file.startswith(_PROBE)


@functools.lru_cache(maxsize=4096)
def within_torch(file: str) -> str:
    """A file's path inside torch's package; empty for any other file."""
    start = getattr(sys.modules.get("torch"), "__file__", None)
    home = os.path.dirname(start or "") + os.sep
    return file[len(home) :] if start and file.startswith(home) else ""


@functools.lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file or within_torch(file)
    return not (installed or file.startswith((_PROBE, _STANDARD, "<frozen", "<string>")))


@functools.lru_cache(maxsize=4096)
def shown(file: str) -> str:
    """The shortest name by which a user finds the file."""
    if "-packages" + os.sep in file:
        return file.rpartition("-packages" + os.sep)[2]
    try:
        here = os.getcwd().rstrip(os.sep) + os.sep
    except OSError:
        return file
    return file[len(here) :] if len(here) > 1 and file.startswith(here) else file


def places(frame: FrameType | None) -> list[Place]:
    """Innermost first, without the probe's own frames."""
    found = []
    while frame is not None:
        code = frame.f_code
        if not is_probe(code.co_filename):
            found.append((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
        frame = frame.f_back
    return found


def places_of(thread: int) -> list[Place]:
    # Bound to a name, the dict would form a cycle with this frame and keep tensors alive.
    return places(sys._current_frames().get(thread))


def site(stack: Iterable[Place]) -> str | None:
    """The innermost line of the user's code, or else of any library but torch."""
    fallback = None
    for file, line, _ in stack:
        if is_own(file):
            return f"{shown(file)}:{line}"
        if fallback is None and not (within_torch(file) or file.startswith((_PROBE, _STANDARD))):
            fallback = f"{shown(file)}:{line}"
    return fallback


def caller(frame: FrameType | None) -> tuple[Place | None, bool]:
    """The user's line, and whether code outside torch called `torch.distributed` itself."""
    outside, direct, is_settled = None, True, False
    while frame is not None:
        file = frame.f_code.co_filename
        if is_own(file):
            return (file, frame.f_lineno, ""), direct
        if outside is None:
            if inside := within_torch(file):
                # The differentiable collectives are Python on every rank, in a backward pass too.
                is_settled = is_settled or (direct and inside.endswith(_DIFFERENTIABLE))
                direct = is_settled or (direct and inside.endswith(_PASSING_ON))
            elif not is_probe(file):
                outside = (file, frame.f_lineno, "")
        frame = frame.f_back
    return outside, direct


def described(stack: list[Place]) -> list[dict[str, Any]]:
    """Outermost first, as Python prints them."""
    frames = []
    outer = [place for place in stack[MOST_FRAMES:] if is_own(place[0])]
    for file, line, function in reversed(stack[:MOST_FRAMES] + outer[:MOST_FRAMES]):
        frame: dict[str, Any] = {"file": shown(file), "line": line, "function": function}
        if is_own(file):
            code = mask_printed(linecache.getline(file, line).strip()[:1000])
            frame.update(own=True, code=code[:200])
        frames.append(frame)
    return frames
