"""The pages that no other test keeps true."""

import re
import subprocess
import sys

import pytest

from docs import generate_cli, generate_log_format
from tests.support.command_line import ROOT
from tracker.logs.decoder import intact

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_command_line_page_is_what_the_commands_say():
    assert generate_cli.PAGE.read_text() == generate_cli.page(), "python -m docs.generate_cli"


def test_the_log_format_page_is_what_the_events_declare():
    written = generate_log_format.PAGE.read_text()
    assert written == generate_log_format.page(), "python -m docs.generate_log_format"
    assert intact(re.search(r"```json\n(.*)\n", written)[1].encode()).step == 25


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not heading or heading in headings(target)), (path, heading)


@pytest.mark.parametrize("page", ["README.md", "docs/running.md", "docs/alerts.md"])
def test_the_examples_of_running_a_job_run(cli, page):
    examples = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (cli.cwd / "train.py").write_text("")
    script = "\n".join(['tracker() { "$0" -m tracker "$@"; }', *examples])
    script = script.replace("-- python", '-- "$0"')
    subprocess.run(["bash", "-ec", script, sys.executable], cwd=cli.cwd, env=cli.env, check=True)
    assert [run["status"] for run in cli.json("runs")] == ["finished"] * len(examples)
