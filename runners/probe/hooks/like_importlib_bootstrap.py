"""Frames that stand between the job and a function that it calls, and that the job does not see.

The file's name is the point: `warnings` and `logging` pass over the frames of a file whose name
holds "importlib" and "_bootstrap", so a `stacklevel` counts as it does without the probe.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Callable

Function = Callable[..., Any]


def surrounded(
    original: Function,
    before: Function | None = None,
    after: Function | None = None,
    failed: Function | None = None,
    is_bypassed: Callable[[], bool] = bool,
) -> Function:
    """`original`, with calls around it, which the caller must have guarded.

    `before` gets the call's arguments; `after` gets the result and then the arguments, and `failed`
    the exception and then the arguments.
    """

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_bypassed():
            return original(*args, **kwargs)
        if before is not None:
            before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            # From Python 3.11 on, a bare `raise` goes on with the traceback as it is set here.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if failed is not None:
                failed(error, *args, **kwargs)
            raise
        if after is not None:
            after(result, *args, **kwargs)
        return result

    return wrapper


def surrounded_method(original: Function, before: Function, after: Function) -> Function:
    """`before` gets the object and the arguments; `after` the object and the result, or None."""

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        before(self, args, kwargs)
        result = None
        try:
            result = original(self, *args, **kwargs)
            return result
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            after(self, result)

    return method


def with_argument_listed(function: Function, place: int, name: str) -> Function:
    """For a function that would use up a generator such as `model.parameters()`."""

    @functools.wraps(function)
    def listing(*args: Any, **kwargs: Any) -> Any:
        if len(args) > place and isinstance(args[place], Iterator):
            args = (*args[:place], tuple(args[place]), *args[place + 1 :])
        elif isinstance(kwargs.get(name), Iterator):
            kwargs[name] = tuple(kwargs[name])
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return listing
