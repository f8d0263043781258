"""Writes docs/sql-schema.md and the examples in docs/sql.md: `python -m docs.generate_sql`."""

from pathlib import Path

from tracker.store import View
from tracker.store.example_queries import EXAMPLES
from tracker.store.views import VIEWS

SCHEMA = Path(__file__).with_name("sql-schema.md")
GUIDE = Path(__file__).with_name("sql.md")
_MARK = "<!-- `python -m docs.generate_sql` writes the rest of this page. -->"


def pages() -> dict[Path, str]:
    schema = [
        "# SQL schema",
        "The views that [SQL](sql.md) can query. `python -m docs.generate_sql` writes this page.",
        ", ".join(f"[{view.name}](#{view.name})" for view in VIEWS),
        *map(_section, VIEWS),
    ]
    guide = [
        GUIDE.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK,
        *(f"### {title}\n\n```sql\n{sql}\n```" for title, sql in EXAMPLES.items()),
    ]
    return {SCHEMA: "\n\n".join(schema) + "\n", GUIDE: "\n\n".join(guide) + "\n"}


def _section(view: View) -> str:
    rows = (
        f"| `{column.name}` | `{column.type}` | {column.description} |" for column in view.columns
    )
    table = "\n".join(["| Column | Type | Meaning |", "|---|---|---|", *rows])
    return f"## {view.name}\n\n{view.description}\n\n{table}"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
