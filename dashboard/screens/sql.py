"""Any query that only reads, with the schema, examples, a chart and a download."""

import io
from decimal import Decimal

import streamlit as st
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.dashboard import controls, elements, live, location
from tracker.errors import UsageError
from tracker.render.figures.answers import answer_figure
from tracker.render.figures.markup import address, folded, prose, section, table, tag, value_text
from tracker.render.figures.panels import banner
from tracker.store import RECIPES, Answer, Store, formats
from tracker.store.reading import QueryError

_MOST_FETCHED = 100_000
_MOST_SHOWN = 500
_LONGEST_CELL = 2_000
_FIRST_QUERY = (
    "SELECT name, status, steps, final_loss, errors, warnings\nFROM runs ORDER BY started_at DESC"
)
_OF_ONE_QUERY = ("x", "y", "by", "hide")
_LAST_ANSWER = "last-answer"


def _guide(store: Store) -> Markup:
    examples = [tag("p", tag("a", r.title, href=address("sql", q=r.sql))) for r in RECIPES]
    views = [
        folded(
            tag("code", view.name),
            tag("p.muted", prose(view.description)),
            table(
                (),
                ((c.name, [c.type, tag("p.muted", prose(c.description))]) for c in view.columns),
                ".wrap",
            ),
        )
        for view in store.views()
    ]
    return tag("div.guide", section("Examples", examples), section("Views", views))


def _answer(store: Store, query: str, again: bool) -> Answer:
    """Kept while the query stays the same, so that changing the chart does not run it again."""
    if again or st.session_state.get(_LAST_ANSWER, (None,))[0] != query:
        live.feed().runs()
        with st.spinner("Running the query"):
            answer = store.ask(query, sandboxed=True, limit=_MOST_FETCHED)
        st.session_state[_LAST_ANSWER] = (query, answer)
    kept: Answer = st.session_state[_LAST_ANSWER][1]
    return kept


def _cell(value: object) -> Markup:
    text = value_text(value if isinstance(value, float) else formats.plain(value))
    text = f"{text[:_LONGEST_CELL]}…" if len(text) > _LONGEST_CELL else text
    return tag("span", text, title=repr(value) if isinstance(value, float) else text)


def _rows(answer: Answer) -> None:
    def as_csv() -> bytes:
        text = io.StringIO()
        formats.write_csv(answer.columns, answer.rows, text)
        return text.getvalue().encode("utf-8-sig")

    told = f"{phrases.count(len(answer.rows), 'row')}"
    if answer.truncated:
        told = f"The first {told}; `tracker sql` gives them all"
    if len(answer.rows) > _MOST_SHOWN:
        told += f". {_MOST_SHOWN} are shown here, and the download has the rest"
    rows = ([_cell(value) for value in row] for row in answer.rows[:_MOST_SHOWN])
    elements.panel(
        "answer", table(answer.columns, rows, ".answer"), tag("p.muted", prose(f"{told}."))
    )
    st.download_button("Download CSV", as_csv, "query.csv", "text/csv", on_click="ignore")


def _chart(answer: Answer) -> None:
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
    names = {name: name for name in columns}
    with st.container(horizontal=True):
        x = controls.choice(
            "X", "x", names, next((n for n in ("job_step", "step", "time") if n in names), None)
        )
        measures = [
            name for name in numbers if name not in (x, "attempt", "rank", "step", "job_step")
        ]
        y = controls.choice("Y", "y", {n: n for n in numbers}, next(iter(measures), None))
        by = controls.choice(
            "A line for each", "by", {"-": "nothing"} | names, "rank" if x != "rank" else None
        )
    figure, left_out = answer_figure(x, columns[x], columns[y], columns.get(by))
    elements.chart("answer", figure)
    elements.notes("chart", [left_out])


def show() -> None:
    store, query = live.feed().store, location.text("q", _FIRST_QUERY)
    main, side = st.columns([3, 1], gap="large")
    with side:
        elements.panel("guide", _guide(store))
    with main:
        again = controls.editor("Query", "q", query, "Run", resets=_OF_ONE_QUERY)
        try:
            answer = _answer(store, query, again or live.has_arrived())
        except UsageError as error:
            told = banner("error", "No answer", phrases.sentence(str(error)))
            excerpt = error.excerpt if isinstance(error, QueryError) else ""
            elements.panel("answer", told, tag("pre.excerpt", excerpt) if excerpt else None)
            return
        _rows(answer)
        _chart(answer)


if __name__ == "__main__":
    show()
