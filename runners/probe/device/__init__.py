"""Reads the job's tensors on any device, with no collective and no wait for a GPU."""
