"""Instruments for what the script itself parses, logs and prints."""


def __getattr__(name):  # type: ignore  # TRANSITION
    import importlib

    homes = {
        "Metrics": "metrics",
        "DescriptionWriter": "description",
        "Arguments": "arguments",
        "PeftConfig": "description",
        "TensorBoardHook": "loggers",
        "WandbHook": "loggers",
        "System": "system",
        "Console": "console",
    }
    if name == "INSTRUMENTS":
        return tuple(map(__getattr__, homes))
    name = "DescriptionWriter" if name == "Describer" else name
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{homes[name]}"), name)
