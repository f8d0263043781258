"""Reads the job's tensors in ways that start no collective and leave no trace."""

from __future__ import annotations

import functools
import re
import sys
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Callable

FAR = 1 << 40  # bytes; no tensor begins this deep in its storage
CACHED = 256  # tensors, which stay in the processor's cache from one pass over them to the next

GradientVersions = dict[int, tuple[int, ...]]  # by the id of a parameter


@functools.cache
def torch_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(sys.modules["torch"].__version__))[:2]))


def local(tensor: Any) -> Any:
    """This rank's own values as a plain, detached tensor; None where it has none to read."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if tensor is None or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            return None
        tensor = own_shard(tensor)
        if is_wrapper_subclass(tensor):
            inner = stored(tensor)
            alike = len(inner) == 1 and inner[0].shape == tensor.shape
            return inner[0] if alike and inner[0].dtype == tensor.dtype else None
        # A subclass's own functions may gather its shards, as ColossalAI's do.
        with torch._C.DisableTorchFunctionSubclass():
            return _detached(tensor, torch)
    return _detached(tensor, torch)


def _detached(tensor: Any, torch: Any) -> Any:
    if tensor.is_meta or (tensor.layout is torch.strided and is_freed(tensor) and tensor.numel()):
        return None
    return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()


def stored(tensor: Any) -> list[Any]:
    """The plain tensors that hold this rank's part of it, the largest first.

    A quantised tensor, such as Float8, has its data and its scales.
    """
    shard = own_shard(tensor)
    if not is_wrapper_subclass(shard):
        return [] if (values := local(shard)) is None else [values]
    names = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else ["elem"]
    # torchao caches the next step's scale beside the weights. It is in no checkpoint.
    parts = (getattr(shard, name, None) for name in names if not name.startswith("_precomputed"))
    inner = [one for part in parts if hasattr(part, "numel") for one in stored(part)]
    return sorted(inner, key=lambda one: -one.numel())


def own_shard(tensor: Any) -> Any:
    tensor = getattr(tensor, "_local_tensor", tensor)
    # The result of an asynchronous collective. Any other subclass may use the name for a part.
    return tensor.elem if hasattr(tensor, "trigger_wait") else tensor


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether its own storage means nothing."""
    plain = sys.modules["torch"].Tensor.__torch_dispatch__
    return getattr(type(tensor), "__torch_dispatch__", plain) is not plain


def is_freed(tensor: Any) -> bool:
    """FSDP frees the storage under tensors that keep their shape. Reading one would crash."""
    return not tensor.untyped_storage().nbytes()


def compiling_check() -> Callable[[], bool]:
    """torch's own function that says whether dynamo is tracing; dynamo knows it by identity."""
    if "torch._utils" not in sys.modules:  # no torch, or another library under its name
        return bool
    torch = sys.modules["torch"]
    check: Callable[[], bool] = getattr(torch.compiler, "is_compiling", torch._utils.is_compiling)
    return check


def in_backward() -> bool:
    """Whether a backward pass is running, which may call hooks, optimizers and further passes."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors in a batch or in a call's arguments."""
    kind = sys.modules["torch"].Tensor
    if isinstance(value, kind):
        yield value
    elif depth and isinstance(value, (list, tuple, dict, UserDict)):
        for item in islice(value if isinstance(value, (list, tuple)) else value.values(), 16):
            if isinstance(item, kind):
                yield item
            elif type(item) not in (int, float, str):
                yield from tensors_in(item, depth - 1)


def in_chunks(tensors: Sequence[Any]) -> Iterable[Sequence[Any]]:
    """For several passes over many tensors, of which only the first then waits for memory."""
    if len(tensors) <= CACHED:
        return [tensors]
    return (tensors[at : at + CACHED] for at in range(0, len(tensors), CACHED))


def gradient_version(gradient: Any) -> tuple[int, ...]:
    """Changes when a backward pass writes to the gradient, or to a DTensor's own shard."""
    if gradient is None:
        return ()
    if type(gradient).__name__ == "Tensor":
        return id(gradient), gradient._version
    return id(gradient), gradient._version, getattr(gradient, "_local_tensor", gradient)._version


def gradient_versions(parameters: Iterable[Any]) -> GradientVersions:
    """Of the parameters that have a gradient."""
    return {
        id(one): gradient_version(gradient)
        for one in parameters
        if (gradient := one.grad) is not None
    }


def autograd_nodes(roots: list[Any], limit: int) -> Iterator[Any]:
    """Those of the graph that a backward pass is about to run, the nearest to the loss first."""
    waiting: deque[Any] = deque(getattr(root, "grad_fn", None) for root in roots)
    visited: set[Any] = {None}
    while waiting and len(visited) <= limit:
        node = waiting.popleft()
        if node not in visited:
            visited.add(node)
            yield node
            # Torch gives each with the number of its input, and OneFlow without.
            waiting.extend(one[0] if type(one) is tuple else one for one in node.next_functions)
