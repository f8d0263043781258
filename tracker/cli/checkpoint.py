"""`tracker checkpoint`."""

from pathlib import Path

import click

from tracker.logs.folder import DataFolder
from tracker.store import Store


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(path: Path, as_json: bool) -> None:
    """Say which run and step wrote a checkpoint, whether it is whole, and what came before it.

    PATH is a file or a folder, and may have been moved or renamed. No code in it is run. Exits 0
    if it is whole, 1 if it is not, and 3 if no run is known to have written it.
    """
    from tracker.lineage.origin import origins
    from tracker.render.lineage import origins_json, origins_text

    found = origins(Store(DataFolder.from_environment()), path)
    click.echo(origins_json(found) if as_json else origins_text(found))
    raise SystemExit(min({origin.exit_code for origin in found} - {0}, default=0))
