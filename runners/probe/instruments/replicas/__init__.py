"""Records what replicas must share besides their weights: buffers and optimizer state."""
