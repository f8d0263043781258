"""A model that is meant to follow the trained one is in use, and has fallen behind for good."""
