"""Replaces a built-in function, such as `sys.exit`, in a way that the job cannot tell."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable


class _Builtin(functools.partial[Any]):
    """A plain function would turn into a method as a class's attribute, and would not pickle."""

    __name__: str

    def __get__(self, *_: Any) -> _Builtin:
        return self

    def __reduce__(self) -> str:
        return self.__name__


def replace_builtin(module: ModuleType, name: str, function: Callable[..., Any]) -> None:
    wrapper = _Builtin(function)
    functools.update_wrapper(wrapper, getattr(module, name))
    wrapper.__module__, wrapper.__name__ = module.__name__, name  # where a pickle finds it
    setattr(module, name, wrapper)
