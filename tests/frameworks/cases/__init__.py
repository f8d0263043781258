"""The cases of the framework suite, one module for each framework."""

CASES = ()
