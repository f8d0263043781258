"""Detectors of faults in the weights, gradients, settings and data of training steps."""
