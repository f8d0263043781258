"""Finds the compiled C kernel: the one that came with the wheel, or one built once into a cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import zlib
from array import array

from ..sketches.definition import rates_of_components
from . import cache

FOLDER = os.path.dirname(os.path.abspath(__file__))
SOURCE = os.path.join(FOLDER, "kernel")
FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-shared", "-fPIC")
RETRY_S = 120  # after a build that failed or was killed

# The rename makes the build atomic.
_BUILD = 'to=$1; shift; "$@" -o "$to.$$" -lm && mv -f "$to.$$" "$to"; rm -f "$to.$$"'


def load() -> ctypes.CDLL | None:
    """The first build that loads here. One may be for another processor or another C library."""
    shipped = [name for name in os.listdir(FOLDER) if name.startswith("_kernel.")]
    for path in (*(os.path.join(FOLDER, name) for name in sorted(shipped)), cached_path()):
        with contextlib.suppress(OSError, AttributeError):
            return open_library(path)
    return None


def open_library(path: str, widest: int = 2) -> ctypes.CDLL:
    """`widest` allows no vector extension (0), AVX2 (1) or AVX-512 (2), where there is one."""
    # The number in each name changes with the arguments, so that a stale build is never called.
    library = ctypes.CDLL(path)
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    tensors = pointer, pointer, number
    for function, arguments in (
        (library.tracker_prepare_2, (ctypes.c_int, pointer)),
        (library.tracker_measure_2, (*tensors, pointer, pointer, pointer)),
        (library.tracker_project_2, (*tensors, pointer, number, number, pointer, number)),
        (library.tracker_sketch_2, (*tensors, pointer)),
        (library.tracker_mark_2, (pointer, pointer, pointer, number, pointer)),
        (library.tracker_encode_2, (pointer, number, pointer, ctypes.c_double, pointer, number)),
    ):
        function.argtypes, function.restype = arguments, None
    rates = array("q", [rate for component in rates_of_components() for rate in component])
    library.tracker_prepare_2(widest, rates.buffer_info()[0])
    return library


def sources(suffixes: tuple[str, ...] = (".c",)) -> list[str]:
    names = sorted(name for name in os.listdir(SOURCE) if name.endswith(suffixes))
    return [os.path.join(SOURCE, name) for name in names]


def cached_path() -> str:
    return cache.path(_build_name())


@functools.cache
def _build_name() -> str:
    version = zlib.crc32(" ".join(FLAGS).encode())
    for path in sources((".c", ".h")):
        with open(path, "rb") as file:
            version = zlib.crc32(file.read(), version)
    return f"kernel-{version:08x}-{sys.platform}-{os.uname().machine}.so"


def compiler() -> str | None:
    import shutil

    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    # Without the developer tools, macOS's `cc` only opens a dialog that offers them.
    tools = ("/Library/Developer/CommandLineTools", "/Applications/Xcode.app")
    return None if sys.platform == "darwin" and not any(map(os.path.isdir, tools)) else found


def start_build() -> bool:
    """Compile in the background, unless another process does. False if no build can come."""
    command = compiler()
    if command is None:
        return False
    target = cached_path()
    build = ["/bin/sh", "-c", _BUILD, "sh", target, os.path.abspath(command), *FLAGS, *sources()]
    return cache.start_once(target, RETRY_S, build)


def prepare() -> None:
    """Start a build if one is needed. Before a job starts, it is ready by the first step."""
    with contextlib.suppress(OSError):
        if load() is None:
            start_build()
