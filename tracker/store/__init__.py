"""The DuckDB store: everything in the logs, and all that is concluded from them, as SQL views."""

from tracker.store.reading import Answer
from tracker.store.recipes import RECIPES, Recipe
from tracker.store.run_rows import RunRow
from tracker.store.store import Store, sql
from tracker.store.view import Column, View

__all__ = ["RECIPES", "Answer", "Column", "Recipe", "RunRow", "Store", "View", "sql"]
