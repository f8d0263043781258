"""`tracker sql --spark MASTER` for many queries on one driver, which is slow to start.

Each line of standard input is a JSON list of arguments, and gets a line with the outcome.
"""

import contextlib
import json
import sys

from click.testing import CliRunner

from tracker.cli import cli
from tracker.history import spark

[master] = sys.argv[1:]
with spark.session(master) as session:
    spark.session = lambda _: contextlib.nullcontext(session)
    for line in sys.stdin:
        arguments = ["sql", "--spark", master, *json.loads(line)]
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        print(json.dumps([result.exit_code, result.stdout, result.stderr]), flush=True)
