"""Writes docs/cli.md from the commands' own help: `python -m docs.generate_cli`."""

from pathlib import Path

import click

from tracker.cli import COMMANDS, cli

PAGE = Path(__file__).with_name("cli.md")
_WIDTH = 96


def page() -> str:
    root = click.Context(cli, info_name="tracker", terminal_width=_WIDTH, **cli.context_settings)
    sections = [
        "# Command line\n\n`python -m docs.generate_cli` writes this page from `--help`.",
        f"```text\n{cli.get_help(root)}\n```",
    ]
    for name in COMMANDS:
        command = cli.get_command(root, name)
        assert command is not None
        context = click.Context(command, parent=root, info_name=name)
        sections += [f"## tracker {name}", f"```text\n{command.get_help(context)}\n```"]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
