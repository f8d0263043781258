from tests.frameworks.case import Case, Fault

CASES = (
    Case(
        "oldest-torch",
        "plain_ddp.py",
        ("0.weight", "2.bias"),
        (Fault(parameter="2.bias"), Fault("crash", "crash", code=1)),
        "oldest",
        layout="dp2",
    ),
)
