"""Loggers in the convention of each training framework."""
