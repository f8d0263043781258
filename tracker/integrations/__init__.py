"""Loggers in the convention of each training framework, for use without `tracker run`."""
