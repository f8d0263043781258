"""One instrument for each thing that is recorded."""
