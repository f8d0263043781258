"""The first failure of a job, told apart from those that follow from it."""
