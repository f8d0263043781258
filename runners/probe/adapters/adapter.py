"""What an adapter is."""

from __future__ import annotations

import sys
from typing import Any

from ..core import Instrument


class Adapter(Instrument):
    """What the probe knows of one framework. It is an instrument, so a failure turns it off."""

    modules: tuple[str, ...] = ()  # the framework's; the probe never imports them itself

    def attach(self) -> None:
        for module in self.modules:
            self.probe.when_imported(self, module, self.hook)

    def hook(self, module: Any) -> None:
        """The job has imported one of `modules`: surround its functions with `probe.wrap`."""
        raise NotImplementedError


def ranks_of(group: Any) -> list[int]:
    """The global ranks in a process group; None is the default one."""
    dist = sys.modules["torch.distributed"]
    return list(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))
