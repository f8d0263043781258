"""A job that has stopped making progress: when to say so, and whom to blame."""
