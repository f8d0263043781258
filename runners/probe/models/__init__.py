"""Finds the job's models, and names and describes their parameters."""
