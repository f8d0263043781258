"""`tracker files`."""

import sys
from fnmatch import fnmatchcase
from pathlib import Path

import click

from tracker.analysis import phrases
from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder
from tracker.render import terminal
from tracker.store import Store
from tracker.store.saved_files import SavedFile, saved_files


@click.command()
@click.argument("reference", metavar="RUN")
@click.argument("patterns", metavar="[NAME]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, allow_dash=True, path_type=Path),
    help="Copy them into this folder. With `-`, print their content.",
)
@click.option("--force", is_flag=True, help="Replace files that are there.")
def command(reference: str, patterns: tuple[str, ...], output: Path | None, force: bool) -> None:
    """List the files that a run has saved, or copy them out.

    NAME may be a pattern, such as '*.json'. Without one, all files are meant.
    """
    store = Store(DataFolder.from_environment())
    run_id = store.resolve(reference).id
    files = _named(saved_files(store, run_id), patterns, run_id)
    if not files:
        click.echo(f"Run {run_id} has saved no files.", err=True)
    elif output is None:
        rows = [(file.name, phrases.size(file.size), file.remark) for file in files]
        click.echo(terminal.table(("NAME", "SIZE", "NOTE"), rows))
    elif lost := [file.name for file in files if file.path is None]:
        raise TrackerError(f"the copy of {phrases.listed(lost)} is missing or incomplete.")
    elif output == Path("-"):
        _print(files)
    else:
        _copy({_target(output, file.name, force): file for file in files})
        click.echo(f"Wrote {phrases.count(len(files), 'file')} into {output}.")


def _named(files: list[SavedFile], patterns: tuple[str, ...], run_id: str) -> list[SavedFile]:
    chosen: dict[str, SavedFile] = {}
    for pattern in patterns:
        found = [file for file in files if file.name == pattern]
        if not (found := found or [file for file in files if fnmatchcase(file.name, pattern)]):
            raise UsageError(f"run {run_id} has saved no file {pattern}.")
        chosen |= {file.name: file for file in found}
    return list(chosen.values()) if patterns else files


def _print(files: list[SavedFile]) -> None:
    for block in (block for file in files for block in file.content()):
        if sys.stdout.isatty():
            block = phrases.printable(block.decode(errors="replace")).encode()
        sys.stdout.buffer.write(block)


def _target(folder: Path, name: str, force: bool) -> Path:
    """A name may come from someone else's archive."""
    target = folder / name
    if "\0" in name or folder.resolve() not in target.resolve().parents:
        raise UsageError(f"{name} would lie outside {folder}. Print it, with `-o -`.")
    if target.exists() and not force:
        raise UsageError(f"{target} exists; --force replaces it.")
    return target


def _copy(targets: dict[Path, SavedFile]) -> None:
    for target, file in targets.items():
        try:
            if target.exists() and file.path and target.samefile(file.path):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as written:
                written.writelines(file.content())
        except OSError as error:
            raise TrackerError(f"cannot write {target}: {error.strerror}.") from error
