"""A run with the values that engines and file formats are apt to change."""

import math
from array import array

from tests.support.history import NAN, log_of_every_kind
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import MetricsEvent
from tracker.runners.probe.log import pack

TEXT = '=it\'s "naïve" 🙂 ${env:HOME} \\ \t\n;--'
DIGESTS = ["0000000000000000", "8000000000000000", "ffffffffffffffff"]
VALUES = {
    "nan": NAN,
    "inf": math.inf,
    "-inf": -math.inf,
    "-zero": -0.0,
    "least": 5e-324,
    "most": 1.7976931348623157e308,
    "third": 1 / 3,
}


def write_extremes(data):
    """Its id starts as that of a file which Spark would hide, and reads as a partition."""
    config = {"nested": {"list": [1, None, TEXT]}, "seed": 2**64 - 1}
    run = WrittenRun(data, TEXT, run_id="_lr=0.1", tags=[TEXT, ""], config=config).step(1)
    digests = pack(array("Q", [int(digest, 16) for digest in DIGESTS]))
    norms = pack(array("f", [NAN, math.inf, 0.1]))
    run.step(1, loss=NAN, grad_norm=math.inf, digest=DIGESTS[-1], digests=digests, norms=norms)
    run.ranks[0].write(MetricsEvent(step=2**63 - 1, source="tracker", values=VALUES))
    return log_of_every_kind(run).end(code=1)
