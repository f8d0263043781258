"""Reads the job's tensors in ways that start no collective and leave no trace."""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, Callable


def local(tensor: Any) -> Any:
    """This rank's own values as a plain, detached tensor; None where it has none to read."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if tensor is None or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            return None
        tensor = getattr(tensor, "_local_tensor", tensor)
        tensor = getattr(tensor, "elem", tensor)  # the result of an asynchronous collective
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    if tensor.is_meta:
        return None
    if tensor.layout is torch.strided and tensor.numel() and not tensor.untyped_storage().size():
        return None  # FSDP frees the storage under tensors that it has gathered
    return tensor.detach()


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which would capture an instrument's work too."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def compiling_check() -> Callable[[], bool]:
    """torch's own function that says whether dynamo is tracing; dynamo knows it by identity."""
    if "torch._utils" not in sys.modules:  # no torch, or another library under its name
        return bool
    torch = sys.modules["torch"]
    check: Callable[[], bool] = getattr(torch.compiler, "is_compiling", torch._utils.is_compiling)
    return check


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors in a batch or in a call's arguments."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif depth and isinstance(value, (dict, UserDict, list, tuple)):
        items = value if isinstance(value, (list, tuple)) else value.values()
        for item in islice(items, 16):
            yield from tensors_in(item, depth - 1)
