"""Follows torchrun's agent, which is no rank, and tells its ranks the round of their rendezvous.

The round is the same on every node. torchrun's own count of restarts is not: it leaves out those
that another node caused, and begins at 0 on a node that joins late.
"""

from __future__ import annotations

import os
from typing import Any

from .. import variables
from ..core import Instrument
from ..process_log import give_up_launcher_rank


class Rounds(Instrument):
    name = "rounds"

    def attach(self) -> None:
        self.probe.when_imported(self, "torch.distributed.launcher.api", self._hook_agent)
        if variables.FIRST_ATTEMPT in os.environ:
            module = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
            self.probe.when_imported(self, module, self._hook)

    def _hook_agent(self, module: Any) -> None:
        self.probe.wrap(self, module, "launch_agent", lambda *_, **__: give_up_launcher_rank())

    def _hook(self, module: Any) -> None:
        self.probe.wrap(self, module.DynamicRendezvousHandler, "next_rendezvous", after=_tell_round)


def _tell_round(_: Any, handler: Any) -> None:
    os.environ[variables.ROUND] = str(int(handler._state_holder.state.round))
