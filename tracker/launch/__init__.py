"""Joins the supervisor to the detectors and the store: what `tracker run` does.

`supervise(command, Options(name="healthy"))` does the same from Python, in the main thread.
"""

from tracker.launch.options import Options
from tracker.launch.session import Outcome, supervise

__all__ = ["Options", "Outcome", "supervise"]
