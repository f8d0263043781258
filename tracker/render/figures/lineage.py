"""The checkpoints that a run loaded, and the runs that loaded its own."""

from collections.abc import Sequence

from markupsafe import Markup

from tracker.render.figures.markup import join, muted, page_url, section, table, tag
from tracker.store.lineage import Lineage

_MAX_ROWS = 20


def lineage_panel(lineage: Lineage) -> Markup:
    loaded = [
        (one.when_text, one.path, _link(one.source_run_id, one.source_name), one.source_step)
        for one in lineage.loaded
    ]
    later = [
        (_link(one.run_id, one.name), one.when_text, one.source_path, one.source_step)
        for one in lineage.loaded_by
    ]
    return join(
        _listing("Checkpoints that it loaded", ("when", "path", "saved by", "at step"), loaded),
        _listing("Runs that loaded its checkpoints", ("run", "when", "path", "of step"), later),
    )


def _listing(
    title: str, header: tuple[str, ...], rows: Sequence[Sequence[object]]
) -> Markup | None:
    more = len(rows) > _MAX_ROWS and f"The view `lineage` has all {len(rows):,}."
    return section(title, table(header, rows[:_MAX_ROWS], ".wrap"), muted(more)) if rows else None


def _link(run_id: str | None, name: str | None) -> Markup:
    if run_id is None:
        return tag("span.muted", "no run here")
    return tag("a", name or run_id, href=page_url("run", run=run_id))
