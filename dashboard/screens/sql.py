"""The SQL page: a read-only query, with the schema, examples, a chart and a download."""

import io
from decimal import Decimal

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.dashboard import components, live, url, widgets
from tracker.errors import UsageError
from tracker.render.figures.markup import folded, muted, page_url, section, table, tag, value_text
from tracker.render.figures.panels import banner
from tracker.render.figures.tabular import query_figure
from tracker.store import QueryResult, Store, formats
from tracker.store.example_queries import EXAMPLES
from tracker.store.user_query import QueryError

_MAX_FETCHED = 100_000
_MAX_SHOWN = 500
_MAX_CELL_LENGTH = 2_000
_FIRST_QUERY = (
    "SELECT name, status, steps, final_loss, errors, warnings\nFROM runs ORDER BY started_at DESC"
)
_QUERY_PARAMS = ("x", "y", "by", "hide")
_LAST_ANSWER = "last-answer"


def _guide(store: Store) -> Markup:
    examples = [
        tag("p", tag("a", title, href=page_url("sql", q=q))) for title, q in EXAMPLES.items()
    ]
    views = [
        folded(
            tag("code", view.name),
            muted(view.description),
            table((), ((c.name, [c.type, muted(c.description)]) for c in view.columns), ".wrap"),
        )
        for view in store.views()
    ]
    return tag("div.guide", section("Examples", examples), section("Views", views))


def _answer(store: Store, query: str, again: bool) -> QueryResult:
    """Kept while the query stays the same, so that changing the chart does not run it again."""
    if again or st.session_state.get(_LAST_ANSWER, (None,))[0] != query:
        live.feed().runs()
        with st.spinner("Running the query"):
            answer = store.ask(query, sandboxed=True, limit=_MAX_FETCHED)
        st.session_state[_LAST_ANSWER] = (query, answer)
    kept: QueryResult = st.session_state[_LAST_ANSWER][1]
    return kept


def _cell(value: object) -> Markup:
    text = value_text(value if isinstance(value, float) else formats.plain(value))
    text = f"{text[:_MAX_CELL_LENGTH]}…" if len(text) > _MAX_CELL_LENGTH else text
    return tag("span", text, title=repr(value) if isinstance(value, float) else text)


def _rows(answer: QueryResult) -> None:
    def as_csv() -> bytes:
        text = io.StringIO()
        formats.write_csv(answer.columns, answer.rows, text)
        return text.getvalue().encode("utf-8-sig")

    message = phrases.count(len(answer.rows), "row")
    if answer.truncated:
        message = f"The first {message}; `tracker sql` gives them all"
    if len(answer.rows) > _MAX_SHOWN:
        message += f". {_MAX_SHOWN} are shown here, and the download has the rest"
    rows = ([_cell(value) for value in row] for row in answer.rows[:_MAX_SHOWN])
    components.panel("answer", table(answer.columns, rows, ".answer"), muted(f"{message}."))
    st.download_button("Download CSV", as_csv, "query.csv", "text/csv", on_click="ignore")


def _chart(answer: QueryResult) -> None:
    # A join may give two columns one name.
    titles = [
        f"{name} ({place + 1})" if name in answer.columns[:place] else name
        for place, name in enumerate(answer.columns)
    ]
    columns = dict(zip(titles, zip(*answer.rows, strict=True), strict=False))
    numbers = [
        name
        for name, values in columns.items()
        if type(next((v for v in values if v is not None), None)) in (int, float, Decimal)
    ]
    if len(answer.rows) < 2 or len(columns) < 2 or not numbers:
        return
    usual_x = next((name for name in ("job_step", "step", "time") if name in columns), None)
    with st.container(horizontal=True):
        x = widgets.choice("X", "x", titles, usual_x)
        measures = (n for n in numbers if n not in (x, "attempt", "rank", "step", "job_step"))
        y = widgets.choice("Y", "y", numbers, next(measures, None))
        groups = {"-": "nothing"} | {name: name for name in columns}
        by = widgets.choice("A line for each", "by", groups, "rank" if x != "rank" else None)
    figure, left_out = query_figure(x, columns[x], columns[y], columns.get(by))
    components.chart("", figure, name="answer")
    components.notes("chart", left_out)


store, query = live.feed().store, url.text("q", _FIRST_QUERY)
main, side = st.columns([3, 1], gap="large")
with side:
    components.panel("guide", _guide(store))
with main:
    again = widgets.editor("Query", "q", query, "Run", resets=_QUERY_PARAMS)
    try:
        answer = _answer(store, query, again or live.has_arrived())
    except UsageError as error:
        message = banner("error", "The query failed", phrases.sentence(str(error)))
        excerpt = error.excerpt if isinstance(error, QueryError) else ""
        components.panel("answer", message, excerpt and tag("pre.excerpt", excerpt))
    else:
        _rows(answer)
        _chart(answer)
