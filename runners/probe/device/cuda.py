"""The few things that the probe asks of CUDA itself, each in a way that cannot harm the job."""

from __future__ import annotations

import contextlib
import sys
from array import array
from collections import defaultdict
from typing import Any, TypeVar

T = TypeVar("T")

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_spare_events: dict[int, list[Any]] = defaultdict(list)


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which would capture an instrument's work too."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "_initialized", True) or "torch._utils" not in sys.modules:
        return False  # CUDA is not in use, or another library goes by torch's name
    # In a forked child, torch says that CUDA is not initialised.
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def is_busy() -> bool:
    """Whether the current stream has work left, behind which more could block the host."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and not cuda.current_stream().query())


def is_inherited(tensor: Any) -> bool:
    """Whether it is on a GPU of the process that this one was forked from."""
    return bool(tensor.is_cuda and not sys.modules["torch"].cuda.is_initialized())


def uuids(tensors: list[Any]) -> list[str]:
    """Of the GPUs that hold them. A process's own numbering of GPUs need not be nvidia-smi's."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return []
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    found = (getattr(cuda.get_device_properties(device), "uuid", None) for device in devices)
    return sorted(str(uuid) for uuid in found if uuid is not None)


def immortal(thing: T) -> T:
    """Never freed, even as Python ends: in a forked child, its destructor would abort."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def stream_of(device: Any) -> int:
    """Stands for the current stream. What was uploaded on one may not have reached another."""
    if device.type != "cuda":
        return 0
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device.index))


def upload(numbers: array[Any], device: Any) -> Any:
    """The numbers as a tensor on `device`, without waiting for it."""
    torch = sys.modules["torch"]
    dtype = {"q": torch.int64, "i": torch.int32, "f": torch.float32}[numbers.typecode]
    host = torch.frombuffer(numbers, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def record_event(stream: Any) -> Any:
    """An event that can be timed. Give it back with `recycle_event`, or it stays for ever."""
    try:
        event = _spare_events[stream.device_index].pop()
    except IndexError:
        event = immortal(sys.modules["torch"].cuda.Event(enable_timing=True))
    event.record(stream)
    return event


def recycle_event(event: Any, stream: Any) -> None:
    _spare_events[stream.device_index].append(event)


def adopt_thread(device: Any) -> None:
    """Make a thread of the probe's own fit to ask about events.

    By default it would open a context on GPU 0, and its questions would break another thread's
    capture.
    """
    import ctypes

    torch = sys.modules["torch"]
    torch.cuda.set_device(device)
    runtime = "hip" if torch.version.hip else "cuda"
    with contextlib.suppress(OSError, AttributeError):  # a runtime that is linked statically
        exchange = getattr(ctypes.CDLL(None), f"{runtime}ThreadExchangeStreamCaptureMode")
        exchange(ctypes.byref(ctypes.c_int(_RELAXED)))
