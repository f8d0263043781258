"""The job's own files, and what its interpreter runs with."""
