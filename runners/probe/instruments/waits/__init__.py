"""Instruments for where a rank stands: collectives, heartbeats, stacks and endings."""

from __future__ import annotations

from ...core import Instrument
from ..collectives.calls import Calls
from ..collectives.groups import Groups
from ..collectives.history import CollectiveHistory
from ..exits import Exits, PoolWorkers
from ..heartbeat import Heartbeat
from ..timing.cuda_graphs import CudaGraphs
from ..timing.phases import Phases

# `Exits` is last, because `exit` closes a log.
INSTRUMENTS: tuple[type[Instrument], ...] = (
    Groups,
    CudaGraphs,
    Phases,
    Calls,
    Heartbeat,
    CollectiveHistory,
    PoolWorkers,
    Exits,
)
