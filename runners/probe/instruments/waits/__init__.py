"""Instruments for where a rank stands: collectives, heartbeats, stacks and endings."""

from __future__ import annotations

from ...instrument import Instrument
from .calls import Calls
from .collectives import Collectives
from .endings import Endings
from .graphs import Graphs
from .groups import Groups
from .heartbeat import Heartbeat
from .phases import Phases
from .pools import Pools

# `Endings` is last, because `exit` closes a log.
INSTRUMENTS: tuple[type[Instrument], ...] = (
    Groups,
    Graphs,
    Phases,
    Calls,
    Heartbeat,
    Collectives,
    Pools,
    Endings,
)
