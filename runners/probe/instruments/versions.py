"""Says so when the job's torch is one that tracker has never been tried on."""

from __future__ import annotations

import functools
import sys

from ..core import Instrument, Step
from ..device.tensors import torch_version
from ..events import WarningEvent

OLDEST, NEWEST = (2, 1), (2, 16)
# Private parts of torch whose loss would not make an instrument fail, and what would go unseen.
_PARTS = {
    "_C._distributed_c10d._dump_fr_trace": "the collectives that torch itself issues",
    "_C._distributed_c10d.ProcessGroup.allreduce": "the script's collectives",
    "_C._distributed_c10d.ProcessGroup.send": "sends and receives",
    "nn.parallel.DistributedDataParallel._pre_forward": "the inputs of DDP",
    "nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced": "waits for buffers",
}


class Versions(Instrument):
    name = "versions"
    _is_told = False

    def on_rank(self) -> None:
        self._is_told = False
        self._tell()

    def on_baseline(self, step: Step) -> None:
        self._tell()

    def _tell(self) -> None:
        if self._is_told or "torch.optim" not in sys.modules or "torch._utils" not in sys.modules:
            return
        self._is_told = True
        if not OLDEST <= torch_version() <= NEWEST:
            known = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))
            unseen = [what for path, what in _PARTS.items() if _find(path) is None]
            hooks = f"It does not show {'; '.join(unseen)}." if unseen else "It has every hook."
            what = f"what is new in torch {sys.modules['torch'].__version__}"
            self.probe.emit(WarningEvent(message=f"{what}, since tracker knows {known}. {hooks}"))


def _find(path: str) -> object:
    torch: object = sys.modules["torch"]
    return functools.reduce(lambda held, name: getattr(held, name, None), path.split("."), torch)
