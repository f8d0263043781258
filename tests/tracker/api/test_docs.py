import re

from tests.support.command_line import ROOT
from tracker.api.unsupported import ON_MODULE, ON_RUN

PAGE = (ROOT / "docs" / "logging.md").read_text()


def test_the_examples_run_and_their_values_can_be_queried(scripts, cli):
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        scripts.python(example)
    rows = cli.sql("""
        SELECT name, status, key, count(*) AS n FROM metrics JOIN runs USING (run_id)
        GROUP BY ALL ORDER BY ALL
    """)
    assert [tuple(row.values()) for row in rows] == [
        ("baseline", "finished", "eval.accuracy", 3),
        ("baseline", "finished", "loss", 3),
        ("evaluation", "finished", "score", 1),
        ("sweep-1", "finished", "val/loss", 3),
        ("training", "finished", "loss", 1),
    ]


def test_every_unsupported_call_is_listed():
    listed = set(re.findall(r"`(\w+)`", PAGE.partition("These are not supported")[2]))
    assert listed >= ON_MODULE | ON_RUN
