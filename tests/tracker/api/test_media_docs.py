import re
import shlex
import sys

import pytest

from tests.support.command_line import ROOT
from tests.support.scripts import warnings
from tests.support.wandb_client import QUIET, offline_environment

PAGE = (ROOT / "docs" / "media.md").read_text()


def test_the_examples_run_and_print_what_the_page_shows(scripts, cli):
    done = scripts.python(*re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    assert warnings(done) == [
        "tracker: the saved copy of config.yaml has *** in place of a secret."
    ]
    for command, output in re.findall(r"^\$ tracker (.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE):
        assert cli.here(*shlex.split(command)).output.split() == output.split()
    kinds = cli.here("sql", "SELECT kind FROM media WHERE run_id = 'samples' ORDER BY step, key")
    assert kinds.output.split() == ["kind", "audio", "video", "figure", "figure", "table"]


@pytest.mark.heavy
def test_the_tables_of_the_wandb_client_are_recorded(scripts, cli, tmp_path):
    script = """
        import PIL.Image

        with wandb.init(settings=quiet) as run:
            table = wandb.Table(["n", "seen"], log_mode="INCREMENTAL")
            for step in range(2):
                image = wandb.Image(PIL.Image.new("L", (2, 2), step), caption="grey")
                table.add_data(step, image)
                run.log({"t": table, "images": [image]})
    """
    with offline_environment(tmp_path) as offline:
        command = ["run", "--", sys.executable, scripts.write(QUIET, script)]
        cli(*command, env=offline | {"WANDB_MODE": "offline"})
    rows = cli.sql("""SELECT step, number, cells->>'n' AS n, cells.seen->>'caption' AS caption,
            (cells.seen->>'file') = (data->>'file') AS is_one_file
        FROM table_rows JOIN media USING (step) WHERE media.key = 'images.0' ORDER BY step""")
    assert [tuple(row.values()) for row in rows] == [(n, n, str(n), "grey", True) for n in (0, 1)]
