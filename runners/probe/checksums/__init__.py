"""Exact digests and norms of tensors. `definition` says what they are; `dispatch` takes them."""

from .definition import Measures  # noqa: F401  # TRANSITION
from .dispatch import measure, measure_any  # noqa: F401  # TRANSITION
