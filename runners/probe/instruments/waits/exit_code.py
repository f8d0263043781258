"""Learns the code of an uncaught SystemExit, which Python shows to no hook and not to `atexit`."""

from __future__ import annotations

import gc
import sys
from typing import Any, Callable


def status_of(code: Any) -> int:
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def watch_exit_code(see: Callable[[Any], None]) -> None:
    """The interpreter reads the exception's `code` as it exits, with no Python code running."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    slot, own_frame = attributes["code"], sys._getframe  # globals are cleared at the very end

    def read(stop: SystemExit) -> Any:
        code = slot.__get__(stop)
        if own_frame().f_back is None:
            see(code)
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
