"""Reads metrics from CSV, JSON and Parquet files, as people and programs really save them."""
