"""Estimates how far tensors have moved, with no copy of them."""
