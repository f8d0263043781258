"""`tracker run`: starts a job, and joins it to the detectors and the store. See `supervisor`."""
