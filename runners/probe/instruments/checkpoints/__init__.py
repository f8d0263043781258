"""Instruments for weights that are saved, loaded, or held by a process that does not train."""
