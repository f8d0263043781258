"""What the read API raises."""

from tracker.errors import UsageError


class ApiError(UsageError, ValueError):
    """A script written for W&B catches either `wandb.Error` or `ValueError`."""
