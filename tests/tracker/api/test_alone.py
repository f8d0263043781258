"""`tracker.init` with no `tracker run` around it."""

import pytest

from tracker.monitor import Monitor


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("sys.exit(3)", 3),
        ("raise SystemExit(3)", 3),
        ("exit(3)", 3),
        ("raise SystemExit('no data')", 1),
        ("class Stop(SystemExit): pass\nraise Stop(4)", 4),
        ("try: raise SystemExit(3)\nexcept SystemExit as stop: stop.code += 2; raise", 5),
        ("try: sys.exit(3)\nexcept SystemExit as stop: assert stop.code == 3", 0),
        ("import threading; threading.Thread(target=sys.exit, args=[3]).start()", 0),
        ("raise SystemExit", 0),
    ],
)
def test_the_run_ends_with_the_code_of_its_process(scripts, ending, code):
    scripts.python("import sys, tracker; tracker.init(); tracker.log({'a': 1})", ending, code=code)
    run = Monitor(scripts.run.folder).poll()
    assert (run.status, run.exit_code) == ("failed" if code else "finished", code)
