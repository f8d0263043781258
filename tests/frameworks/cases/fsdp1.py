from tests.frameworks.case import FLAT, REPLICATED, Case, Fault
from tests.frameworks.cases.deepspeed import NAMES, RATE

CASES = (
    Case("fsdp1-flat", "fsdp1.py", NAMES, (RATE,), layout="dp2", reasons=(FLAT,)),
    Case("fsdp1-original", "fsdp1.py --original 1", NAMES, (), layout="dp2", reasons=(FLAT,)),
    Case(
        "fsdp1-unsharded",
        "fsdp1.py --strategy NO_SHARD",
        NAMES,
        (Fault(parameter="head.bias"),),
        layout="dp2",
        reasons=(REPLICATED,),
    ),
)
