"""The hparams.yaml that Lightning's loggers leave beside their metrics."""

from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers.source_run import ImportContext
from tracker.importers.text import read_yaml

FILE = "hparams.yaml"


def hyperparameters(folder: Path, context: ImportContext) -> dict[str, Any]:
    path = folder / FILE
    try:
        return read_yaml(path, context.options.encoding) if path.is_file() else {}
    except UsageError as error:
        context.note(f"the config is left out, since {error}")
        return {}
