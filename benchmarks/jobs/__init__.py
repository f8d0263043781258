"""The scripts that the benchmarks run."""
