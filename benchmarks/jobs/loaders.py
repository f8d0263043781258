"""Loads a source with another library, and prints how many rows or values it holds."""

import importlib
import sys
from pathlib import Path


def load_csv(path: Path) -> int:
    import pandas

    return int(pandas.read_csv(path).shape[0])


def load_events(folder: Path) -> int:
    """As TensorBoard's Python server does, but keeping every value."""
    loader = importlib.import_module(
        "tensorboard.backend.event_processing.plugin_event_accumulator"
    )
    loaded = loader.EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return sum(len(loaded.Tensors(tag)) for tag in loaded.Tags()["tensors"])


if __name__ == "__main__":
    source = Path(sys.argv[1])
    print(load_events(source) if source.is_dir() else load_csv(source))
