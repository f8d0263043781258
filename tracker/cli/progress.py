"""A progress bar, where there is a terminal to show it."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount done."""
    with click.progressbar(
        length=total,
        label=label,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        update_min_steps=total // 200 + 1,
    ) as bar:
        yield bar.update
        bar.finish()
        bar.pos = total
        bar.render_progress()
