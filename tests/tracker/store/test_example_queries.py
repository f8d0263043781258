import socket
from unittest.mock import ANY

import pytest

from tracker.store.example_queries import EXAMPLES

# For the runs of tests/support/history.py.
EXPECTED = {
    "The best run for each config, whatever its seed": [
        ('{"lr":0.1}', "long", 1 / 8),
        ('{"lr":0.2}', "drifted", pytest.approx(1 / 5)),
        ('{"lr":0.5}', "scaled", pytest.approx(1 / 3)),
    ],
    "The first step at which ranks diverged, in runs where each holds the whole model": [
        ("drifted", 0, 3)
    ],
    "The parameters whose replicas diverged first in the latest run, under any layout": [
        (0, "Net", "head.weight", 3)
    ],
    "Overflows per rank": [("scaled", 0, 1, 2), ("scaled", 1, 1, 2)],
    "The hosts that findings name most often": [(socket.gethostname(), 1)],
    "The root cause in each run that has one": [("drifted", "replica_desync", 3, [2], ANY)],
    "The latest run's loss, with its spread over ranks": [
        (0, step, pytest.approx(1 / step), 1 / step, 1 / step) for step in range(1, 6)
    ],
    "The latest run's loss as one curve across its restarts": [
        (step, pytest.approx(1 / step)) for step in range(1, 6)
    ],
    "Where the loss first stopped being finite": [("scaled", 0, 0, 2), ("scaled", 0, 1, 2)],
    "Step time per run": [
        ("long", "long", 2, 2),
        *((name, name, 0.5, 0.5) for name in ("drifted", "scaled", "short")),
    ],
    "The last value of every metric, a column each": [("short", 0.5, 100)],
    "Peak memory per rank": [("short", 1, 2), ("short", 0, 1)],
    "Warnings that ranks printed": [("short", "UserWarning: slow", [0, 1])],
}


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_answers_its_question(history, title):
    assert history.ask(EXAMPLES[title]).rows == EXPECTED[title]
