"""Tells the user's code from libraries, and describes stacks without keeping a frame alive."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Iterable
from types import FrameType

from .events import Frame
from .masking import mask_printed

Location = tuple[str, int, str]  # file, line, function
Stack = list[Location]  # innermost first

MAX_FRAMES = 48
_PROBE = os.path.dirname(__file__) + os.sep
_DIFFERENTIABLE = os.path.join("distributed", "nn", "functional.py")
_FORWARDERS = ("_c10d.py", "c10d_logger.py", "eval_frame.py")
_STDLIB = os.path.dirname(os.__file__) + os.sep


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
    return not (installed or file.startswith((_PROBE, _STDLIB, "<frozen", "<string>")))


@functools.lru_cache(maxsize=4096)
def short_path(file: str) -> str:
    """The shortest name by which a user finds the file."""
    if "-packages" + os.sep in file:
        return file.rpartition("-packages" + os.sep)[2]
    try:
        here = os.getcwd().rstrip(os.sep) + os.sep
    except OSError:
        return file
    return file[len(here) :] if len(here) > 1 and file.startswith(here) else file


def walk(frame: FrameType | None) -> Stack:
    """Without the probe's own frames."""
    found = []
    while frame is not None:
        code = frame.f_code
        if not is_probe(code.co_filename):
            found.append((code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
        frame = frame.f_back
    return found


def of_thread(thread: int) -> Stack:
    # Bound to a name, the dict would form a cycle with this frame and keep tensors alive.
    return walk(sys._current_frames().get(thread))


def site(stack: Iterable[Location]) -> str | None:
    """The innermost line of the user's code, or else of any library but torch."""
    fallback = None
    for file, line, _ in stack:
        if is_own(file):
            return f"{short_path(file)}:{line}"
        if fallback is None and not (within_torch(file) or file.startswith((_PROBE, _STDLIB))):
            fallback = f"{short_path(file)}:{line}"
    return fallback


def caller(frame: FrameType | None) -> tuple[Location | None, bool]:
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
                direct = is_settled or (direct and inside.endswith(_FORWARDERS))
            elif not is_probe(file):
                outside = (file, frame.f_lineno, "")
        frame = frame.f_back
    return outside, direct


def as_frames(stack: Stack) -> list[Frame]:
    """Outermost first, as Python prints them."""
    outer = [location for location in stack[MAX_FRAMES:] if is_own(location[0])]
    return [_frame(*location) for location in reversed(stack[:MAX_FRAMES] + outer[:MAX_FRAMES])]


def _frame(file: str, line: int, function: str) -> Frame:
    own = is_own(file)
    code = mask_printed(linecache.getline(file, line).strip()[:1000])[:200] if own else None
    return Frame(file=short_path(file), line=line, function=function, own=own, code=code)
