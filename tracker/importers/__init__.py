"""Reads other tools' runs and tracker's archives, and writes them to the data folder as logs."""
