"""The cases of the framework suite, one module for each framework."""

from tests.frameworks.cases import oldest, oneflow, ray, trainers

CASES = (
    *oldest.CASES,
    *oneflow.CASES,
    *ray.CASES,
    *trainers.CASES,
)
