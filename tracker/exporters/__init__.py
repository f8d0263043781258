"""Writes runs out: the store's views as Parquet or CSV, or whole runs as an archive."""
