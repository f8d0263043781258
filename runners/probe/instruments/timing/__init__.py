"""Where the time of each step goes, on the host and on the GPU."""
