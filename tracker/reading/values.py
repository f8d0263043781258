"""Stored JSON values as the Python values and pandas columns that they were."""

from typing import Any

import pandas as pd

_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def with_floats(value: Any) -> Any:
    """A copy, in which NaN and the infinities are numbers again. JSON holds them as text."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_floats(item) for item in value]
    return float(value) if isinstance(value, str) and value in _NON_FINITE else value


def column(values: list[Any]) -> pd.Series:
    """pandas would make floats of integers, and objects of booleans, where one run lacks them."""
    kinds = {type(value) for value in values}
    if kinds == {bool, type(None)}:
        return pd.Series(values, dtype="boolean")
    if kinds == {int, type(None)}:
        fits = all(-(2**63) <= value < 2**63 for value in values if value is not None)
        return pd.Series(values, dtype="Int64" if fits else object)
    return pd.Series(values)
