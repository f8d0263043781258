"""The strategies that are compared with a plain run: the `CASES` of each module here."""

import importlib
import pkgutil

CASES = tuple(
    case
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for case in importlib.import_module(module.name).CASES
)
