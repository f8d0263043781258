"""What the ranks printed."""

import re
from collections.abc import Callable, Sequence

from markupsafe import Markup

from tracker.render.figures.markup import tag
from tracker.store.series_records import Line

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def console_panel(
    lines: Sequence[Line],
    link: Callable[[Line], str] | None = None,
    marked: str = "",
    view: str | None = None,
) -> Markup:
    """Each time leads to its `link`. New lines of one `view` wait while old ones are read."""

    def row(line: Line) -> Markup:
        time = tag(
            "a.muted" if link else "span.muted",
            f"{line.time:%m-%d %H:%M:%S}",
            href=link(line) if link else None,
            title=f"{line.time:%Y-%m-%d %H:%M:%S.%f} UTC",
        )
        return tag(
            f"div.line{'.stderr' * (line.stream == 'stderr')}{'.marked' * (line.id == marked)}",
            time,
            tag("span.muted", "launcher" if line.rank is None else f"rank {line.rank}"),
            tag("span.muted", f"step {line.step}" if line.step else ""),
            tag("span", _TERMINAL_STYLE.sub("", line.text)),
        )

    return tag("div.console", tag("div", list(map(row, lines))), data_view=view)
