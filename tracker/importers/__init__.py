"""Brings other tools' runs and tracker's archives in as logs, and writes runs out."""
