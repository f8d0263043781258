"""Instruments for the training step: its bounds, loss, gradients, weights, settings and data."""

from __future__ import annotations

from ...instrument import Instrument
from ...models.registry import Registry
from .batches import Batches
from .by_hand import ByHand
from .clipping import Clipping
from .engines import Engines
from .gradients import Gradients
from .grads import Grads
from .intentions import Intentions
from .leftovers import Leftovers
from .losses import Losses
from .own_gradient import OwnGradient
from .precision import Precision
from .scalers import Scalers
from .settings import Settings
from .steps import Steps
from .weights import Weights

INSTRUMENTS: tuple[type[Instrument], ...] = (
    Registry,
    Steps,
    Grads,
    Scalers,
    Precision,
    Gradients,
    OwnGradient,
    Clipping,
    ByHand,
    Losses,
    Leftovers,
    Weights,
    Settings,
    Batches,
    Intentions,
    Engines,
)
