"""The list of pages, and the bar at the top that links to them."""

from dataclasses import dataclass

from markupsafe import Markup

from tracker.dashboard import url
from tracker.render.figures.markup import page_url, tag


@dataclass(frozen=True)
class Page:
    path: str  # in the URL, and the name of its script in `screens`
    title: str
    keeps: tuple[str, ...] = ("run",)  # the parameters that it takes over from the page before
    has_charts: bool = True  # as a rule, so that plotly.js loads while the server is at work


_PAIR = ("reference", "candidate")
HOME = Page("runs", "Runs", (), has_charts=False)
GROUPS = {
    "All runs": (
        HOME,
        Page("metrics", "Metrics"),
        Page("media", "Media", has_charts=False),
        Page("changes", "Changes", _PAIR, has_charts=False),
        Page("compare", "Compare", _PAIR),
        Page("sql", "SQL", ()),
    ),
    "One run": (
        Page("run", "Overview"),
        Page("model", "Model"),
        Page("ranks", "Ranks"),
        Page("hang", "Hang"),
        Page("logs", "Logs", has_charts=False),
        Page("timing", "Step time"),
        Page("system", "System"),
    ),
}
PAGES = [page for pages in GROUPS.values() for page in pages]


def bar(current: str, icon: str) -> Markup:
    """`current` is the title of the page that is open, and `icon` is SVG."""

    def link(page: Page) -> Markup:
        kept = {name: url.texts(name) for name in page.keeps}
        target = page_url("" if page is HOME else page.path, **kept).removesuffix("?")
        return tag("a", page.title, href=target, aria_current=page.title == current and "page")

    groups = [
        tag("div.group", map(link, pages), role="group", aria_label=title)
        for title, pages in GROUPS.items()
    ]
    return tag("nav.menu", tag("span.brand", Markup(icon), "tracker"), groups, aria_label="Pages")
