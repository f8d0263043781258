"""Starts a job with the probe inside, passes signals on, and records how its processes end."""
