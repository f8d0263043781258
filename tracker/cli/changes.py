"""The commands that show what runs were started with: diff and code."""

from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.analysis.changes import Changes, Setup
from tracker.errors import UsageError
from tracker.exporters import code as exporter
from tracker.logs.folder import DataFolder
from tracker.render import changes as render
from tracker.store import Store
from tracker.store.code import setup_of


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--all", "everything", is_flag=True, help="Also show what is the same.")
@click.option(
    "--attempts",
    type=(int, int),
    metavar="N M",
    help="Attempt N of A and M of B, which may be one run. Default: the last of each.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def diff(a: str, b: str, everything: bool, attempts: tuple[int, int] | None, as_json: bool) -> None:
    """Show how run B's config, code, packages and environment differ from run A's."""
    store = Store(DataFolder.from_environment())
    first, second = attempts or (None, None)
    changes = Changes(
        setup_of(store, store.resolve(a).id, first), setup_of(store, store.resolve(b).id, second)
    )
    click.echo((render.changes_json if as_json else render.changes_text)(changes, everything))


@click.command()
@click.argument("reference", metavar="RUN")
@click.argument("path", required=False)
@click.option("--patch", is_flag=True, help="Print the uncommitted changes, for `git apply`.")
@click.option("--requirements", is_flag=True, help="Print the packages, as `pip freeze` does.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="Write the files, the patch and the requirements into this new folder.",
)
@click.option("--attempt", type=int, help="Default: the last.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def code(
    reference: str,
    path: str | None,
    patch: bool,
    requirements: bool,
    output: Path | None,
    attempt: int | None,
    as_json: bool,
) -> None:
    """List the code, packages and environment that RUN recorded, or print its file PATH."""
    if sum(map(bool, (path, patch, requirements, output, as_json))) > 1:
        raise UsageError("give only one of PATH, --patch, --requirements, --output and --json.")
    store = Store(DataFolder.from_environment())
    setup = setup_of(store, store.resolve(reference).id, attempt)
    if (path or output) and not setup.files:
        raise UsageError(f"{setup.label} recorded no code: {setup.why_no_code}.")
    if (patch and setup.uncommitted is None) or (requirements and not setup.packages):
        raise UsageError(f"{setup.label} recorded no {'git diff' if patch else 'packages'}.")
    if output:
        count = phrases.count(exporter.write_folder(setup, output), "file")
        click.echo(phrases.printable(f"Wrote {count} into {output}."))
    elif path or patch or requirements:
        text = (
            _file(setup, path)
            if path
            else (exporter.patch if patch else exporter.requirements)(setup)
        )
        click.echo(phrases.printable(text), nl=False)
    else:
        click.echo(render.setup_json(setup) if as_json else render.setup_text(setup))
    lacking = [*(setup.files.values() if output else ())]
    lacking += (setup.uncommitted or {}).values() if output or patch else ()
    for name, note in {file.path: file.note for file in lacking if file.text is None}.items():
        click.echo(phrases.printable(f"tracker: {name} is left out: {note}."), err=True)


def _file(setup: Setup, path: str) -> str:
    if (file := setup.files.get(path)) is None:
        raise UsageError(f"there is no file {path!r}; `tracker code {setup.run_id}` lists them.")
    if file.text is None:
        raise UsageError(f"{path} was left out: {file.note}.")
    return file.text
