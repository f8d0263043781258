"""Measures what tracker costs. `python -m benchmarks` rewrites docs/performance.md."""
