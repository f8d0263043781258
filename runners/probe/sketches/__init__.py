"""Sketches: a few numbers per tensor, by which runs under different strategies are compared."""
