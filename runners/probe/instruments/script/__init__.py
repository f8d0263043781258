"""Instruments for what the script itself parses, logs and prints."""
