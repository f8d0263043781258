"""`tracker.Api`: stored runs as Python objects and DataFrames, with the calls of W&B's `Api`."""

from tracker.reading.api import Api

__all__ = ["Api"]
