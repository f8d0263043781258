"""The cases of the framework suite, one module for each framework."""

from tests.frameworks.cases import (
    colossalai,
    deepspeed,
    fsdp1,
    megatron,
    oldest,
    oneflow,
    ray,
    torchtitan,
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
    *torchtitan.CASES,
    *trainers.CASES,
)
