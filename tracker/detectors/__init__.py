"""Folds the events of a run into findings. Knows nothing of files, terminals or pages."""
