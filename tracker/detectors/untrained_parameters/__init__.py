"""Trainable parameters that get no gradient while others learn."""
