"""Draws the pinned charts and the open sections. Nothing is queried for the others."""

from collections.abc import Callable, Iterator, Sequence

from markupsafe import Markup

from tracker.dashboard import components, sections, url
from tracker.dashboard.sections import PAGE, Section
from tracker.render.figures.markup import tag
from tracker.render.figures.overlay_figures import Drawn
from tracker.render.figures.overlays import Overlays

PARAMETERS = ("open", "pages", "sections")  # those that lose their meaning with another search
_PATH = "metrics"
_LISTED = 40  # sections, until more are asked for
_COLUMNS = 3


def draw(overlays: Overlays, search: str, figures: Callable[[list[str]], Iterator[Drawn]]) -> None:
    """`figures` is asked once, for all the charts that are shown."""
    pinned = [name for name in url.texts("metric") if name in overlays.charts]
    found = sections.sections(overlays, search, pinned)
    # A URL that names its charts shows those alone, until a section is opened or searched.
    is_named = url.text("metric") == "-" or bool(pinned)
    usual = sections.open_at_first(found, bool(search)) if search or not is_named else []
    opened = [name for name in url.texts("open") or usual if name != "-"]
    most = url.integer("sections") or _LISTED
    listed = [one for place, one in enumerate(found) if place < most or one.name in opened]
    shown = {
        section.name: [section.charts[place] for place in sections.page_of(section, _pages())]
        for section in listed
        if section.name in opened
    }
    names = [*pinned, *(name for own in shown.values() for name in own)]
    drawn = dict(zip(names, figures(names), strict=True))

    def grid(names: Sequence[str]) -> None:
        for name in components.grid(names, 2 if len(names) in (2, 4) else _COLUMNS):
            chart, pin = drawn[name], _pin(name, opened)
            title, notes = chart.plan.title, chart.notes
            components.chart(title, chart.figure, name, zoom=True, beside=pin, remarks=notes)

    if pinned:
        components.panel("pinned", tag("div.section-bar", tag("b", "Pinned")))
        grid(pinned)
    bars = []
    for section in listed:
        bars.append(_bar(section, opened))
        if section.name in shown:
            components.panel(f"section {section.name}", bars)
            grid(shown[section.name])
            bars = []
    if len(listed) < len(found):
        more = url.here(_PATH, sections=most + 5 * _LISTED)
        bars.append(tag("p", tag("a", f"Show more of {len(found):,} sections", href=more)))
    if bars:
        components.panel("sections", bars)
    if search and not found:
        other = "other " if pinned else ""
        components.placeholder(f"No {other}metric matches", "Each word must occur in its key.")


def _pages() -> dict[str, int]:
    """From parameters such as `pages=2:train/`."""
    given = (text.partition(":") for text in url.texts("pages"))
    return {name: int(page) for page, _, name in given if page.isdecimal() and len(page) < 9}


def _pin(name: str, opened: list[str]) -> Markup:
    pinned = [one for one in url.texts("metric") if one != "-"]
    target = url.here(_PATH, metric=url.toggled(pinned, name), open=opened or "-")
    return tag("a.pin", "Unpin" if name in pinned else "Pin", href=target)


def _bar(section: Section, opened: list[str]) -> Markup:
    is_open, count = section.name in opened, len(section.charts)
    fold = tag(
        "a.fold",
        tag("b", section.title),
        " ",
        tag("span.muted", f"{count:,}"),
        href=url.here(_PATH, open=url.toggled(opened, section.name) or "-"),
        aria_expanded=str(is_open).lower(),
    )
    return tag("div.section-bar", fold, is_open and count > PAGE and _pager(section))


def _pager(section: Section) -> list[Markup]:
    shown = sections.page_of(section, _pages())

    def link(text: str, start: int) -> Markup:
        pages = _pages() | {section.name: start // PAGE + 1}
        target = url.here(_PATH, pages=[f"{page}:{name}" for name, page in pages.items()])
        return tag("a", text, href=target if 0 <= start < len(section.charts) else None)

    place = tag("span.muted", f"{shown.start + 1:,} to {shown.stop:,}")
    return [link("Previous", shown.start - PAGE), place, link("Next", shown.start + PAGE)]
