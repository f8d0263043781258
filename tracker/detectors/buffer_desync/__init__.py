"""Buffers that steer training must be equal on all replicas."""
