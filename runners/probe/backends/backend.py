"""What the step machine and the instruments need to know about a library's tensors."""

from __future__ import annotations

from typing import Any

from ..checksums.dispatch import Replay
from ..events import ParameterRow
from ..models.placement import Placements


class Backend:
    """No method may start a collective, or keep a tensor."""

    name = ""  # of the library's module
    has_version_counters = False  # so that a write to a tensor shows without reading it

    def local(self, tensor: Any) -> Any:
        """This rank's own values as a plain, detached tensor; None where it has none to read."""
        raise NotImplementedError

    def first_value(self, values: Any) -> Any:
        """Of a local tensor that is not empty: a float, or a `Late` of one."""
        raise NotImplementedError

    def measure(self, tensors: list[Any], plain: bool, replay: Replay | None = None) -> Any:
        """`Measures` of this rank's part of each, or a `Late` of them. None measures 0, 0.0."""
        raise NotImplementedError

    def sketch(self, tensors: dict[int, Any], divisor: Any = None) -> Any:
        """Packed sketches of this rank's part of each, by position, or a `Late` of them."""
        raise NotImplementedError

    def quick_norms(self, tensors: list[Any]) -> Any:
        """The norm of each, where that costs far less than `measure`; otherwise None."""
        return None

    def min_stride(self, parameters: list[Any]) -> int:
        """Under any budget, at most one step in this many is worth measuring."""
        return 1

    def kernel(self, tensor: Any) -> str | None:
        """What measures it, for `tracker doctor`."""
        return None

    def is_here(self, parameter: Any) -> bool:
        """Whether this rank holds it, or a shard of it."""
        return True

    def are_plain(self, parameters: list[Any]) -> bool:
        """Whether `measure` may take them as they are, without `local`."""
        return False

    def signature(self, parameters: list[Any]) -> Any:
        """Changes when their rows must be made afresh. It is taken at every step."""
        raise NotImplementedError

    def row(self, model: str, name: str, parameter: Any) -> ParameterRow:
        raise NotImplementedError

    def place(self, parameters: list[Any], modules: list[Any], placements: Placements) -> None:
        """Put into their rows what the library itself knows of replicas and shards."""
        raise NotImplementedError

    def devices(self, parameters: list[Any]) -> tuple[str | None, list[str]]:
        """The first one's device, and the UUIDs of the GPUs that hold any."""
        raise NotImplementedError
