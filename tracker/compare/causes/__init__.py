"""Says in words what kind of difference a divergence is, and where to look for it."""
