"""The pages that no other test keeps true."""

import re
import subprocess
import sys

import pytest

from docs import generate_cli
from tests.support.command_line import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_command_line_page_is_what_the_commands_say():
    assert generate_cli.PAGE.read_text() == generate_cli.page(), "python -m docs.generate_cli"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/running.md"])
def test_the_examples_of_running_a_job_run(cli, page):
    examples = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (cli.cwd / "train.py").write_text("")
    script = "\n".join(['tracker() { "$0" -m tracker "$@"; }', *examples])
    script = script.replace("-- python", '-- "$0"')
    subprocess.run(["bash", "-ec", script, sys.executable], cwd=cli.cwd, env=cli.env, check=True)
    assert [run["status"] for run in cli.json("runs")] == ["finished"] * len(examples)
