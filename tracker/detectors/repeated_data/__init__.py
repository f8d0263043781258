"""Data that repeats although the script did not ask for it."""
