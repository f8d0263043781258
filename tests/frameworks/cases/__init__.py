"""The cases of the framework suite, one module for each framework."""

from tests.frameworks.cases import (
    colossalai,
    deepspeed,
    fsdp1,
    megatron,
    oldest,
    oneflow,
    ray,
    trainers,
)

CASES = (
    *colossalai.CASES,
    *deepspeed.CASES,
    *fsdp1.CASES,
    *megatron.CASES,
    *oldest.CASES,
    *oneflow.CASES,
    *ray.CASES,
    *trainers.CASES,
)
