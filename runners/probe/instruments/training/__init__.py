"""Instruments for the training step: its loss, gradients, weights, settings and data."""
