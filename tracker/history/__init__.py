"""A team's history: finished runs from many stores, as one Parquet data set."""
