"""Failures that reach the user as one sentence."""


class TrackerError(Exception):
    """tracker could not do its own work."""

    exit_code = 125


class UsageError(TrackerError):
    """The request cannot be met as it stands: an unknown run, bad SQL, a file that is no import."""

    exit_code = 2


# What a script written for W&B names in its `except` clauses.
Error = CommError = AuthenticationError = TrackerError
