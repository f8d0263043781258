"""The DuckDB store: everything in the logs, and all that is concluded from them, as SQL views.

Writing: `sync` finds what is new, `event_rows` and `assessment_rows` make rows for the tables in
`schema`, and a `transaction` commits them. Reading goes through `Store` to the `views`.
"""

from tracker.store.run_list import RunRow
from tracker.store.store import Store, sql
from tracker.store.user_query import QueryResult
from tracker.store.views import View

__all__ = ["QueryResult", "RunRow", "Store", "View", "sql"]
