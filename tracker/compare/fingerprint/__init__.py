"""A small file that stands in for a run in a comparison, so that a repository can hold it."""
