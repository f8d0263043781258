"""The hparams.yaml that Lightning's loggers leave beside their metrics."""

from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers.records import Reading
from tracker.importers.text_files import yaml_mapping

FILE = "hparams.yaml"


def hyperparameters(folder: Path, reading: Reading) -> dict[str, Any]:
    path = folder / FILE
    if not path.is_file():
        return {}
    try:
        return yaml_mapping(path, reading.options.encoding)
    except UsageError as error:
        reading.note(f"the config is left out, since {error}")
        return {}
