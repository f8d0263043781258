"""Two runs' config, code and environment side by side; and what one run recorded."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from os.path import commonprefix
from string import ascii_letters, digits

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.changes import Changes, File, Section, Setup, State, Value
from tracker.render.changes import ABSENT, file_rows, file_state, hunk_lines, is_worth_showing
from tracker.render.figures.markup import folded, join, muted, swatch, table, tag
from tracker.render.figures.panels import banner
from tracker.runners.process.patches import LineMatcher, lines_of

FileLink = Callable[[Setup, str], str]  # to a run's file, by its path

MAX_LINES = 3_000  # of code on one page
MAX_ROWS = 1_000  # of one table
_MAX_LINE_LENGTH = 2_000
_CONTEXT = 3


def changes_panel(changes: Changes, colours: Sequence[str], link: FileLink) -> Markup:
    return _ChangesPanel(changes, colours, link).draw()


class _ChangesPanel:
    def __init__(self, changes: Changes, colours: Sequence[str], link: FileLink) -> None:
        self._changes, self._link, self._room = changes, link, MAX_LINES
        self._runs = (changes.a, changes.b)
        self._names = [
            join(swatch(colour), tag("b", side), " ", run.name)
            for side, run, colour in zip("AB", self._runs, colours, strict=True)
        ]

    def draw(self) -> Markup:
        changes = self._changes
        sections = {name: one for name, one in changes.sections.items() if one.is_telling}
        tiles = [
            tag(
                "div" + (".differs" if one.differences else ""),
                tag("dt", one.title),
                tag("dd", one.headline),
            )
            for one in sections.values()
        ]
        ordered = sorted(sections.items(), key=lambda item: item[1].is_same)
        parts = [self._section(name, one) for name, one in ordered]
        return tag("div.changes", tag("dl.latest", tiles), muted(*changes.remarks()), parts)

    def _section(self, name: str, section: Section[Value] | Section[File]) -> Markup:
        title = tag("h3", section.title, " ", tag("small", section.summary))
        if section.missing:
            return tag(f"section.{name}", title, banner("quiet", section.missing))
        values = [item for item in section.items if isinstance(item, Value)]
        files = [item for item in section.items if isinstance(item, File)]
        body = self._values(values) if values else self._files(files, name == "uncommitted")
        return tag(f"section.{name}", title, body)

    def _values(self, values: list[Value]) -> Markup:
        def rows(shown: list[Value]) -> Markup:
            cells = ([one.key, *_marked_values(one)] for one in shown[:MAX_ROWS])
            return join(table(["", *self._names], cells, ".sides"), _more_rows(len(shown)))

        same = [one for one in values if one.state is State.SAME]
        others = [one for one in values if one.state is not State.SAME]
        return join(
            bool(others) and rows(others),
            bool(same) and folded(f"{len(same):,} the same", rows(same)),
        )

    def _files(self, files: list[File], are_patches: bool) -> Markup:
        same = [file for file in files if file.state is State.SAME]
        others = [file for file in files if file.state is not State.SAME]
        names = (
            [
                file.key
                if are_patches
                else tag("a", file.key, href=self._href(1, file.sides[-1].path))
            ]
            for file in same[:MAX_ROWS]
        )
        listed = folded(f"{len(same):,} the same", table((), names), _more_rows(len(same)))
        cards = [self._file(file, are_patches) for file in others[:MAX_ROWS]]
        return join(cards, _more_rows(len(others)), bool(same) and listed)

    def _href(self, side: int, path: str) -> str:
        return self._link(self._runs[side], path)

    def _file(self, file: File, is_patch: bool) -> Markup:
        links = [
            tag("a", f"Read {'AB'[index]}", href=self._href(index, side.path))
            for index, side in enumerate((file.a, file.b))
            if side and side.text is not None and not is_patch
        ]
        state = tag("span.muted", file_state(file))
        head = tag("div.head", tag("b.path", file.key), state, tag("span.links", links))
        if is_patch:
            patches = [
                tag(
                    "div",
                    tag("div.names", tag("span", name, ", against its commit")),
                    self._cut(_patch_rows(side.text)),
                )
                for name, side in zip(self._names, (file.a, file.b), strict=True)
                if side and side.text
            ]
            return tag("div.file", head, bool(patches) and tag("div.patches", patches))
        if not file.has_text or file.state is State.UNKNOWN or not is_worth_showing(file):
            return tag("div.file", head)
        old, new = map(lines_of, file.texts)
        names = tag("div.names", [tag("span", name) for name in self._names])
        return tag("div.file", head, names, self._cut(_rows(old, new)))

    def _cut(self, rows: Iterator[Markup]) -> Markup:
        shown = list(islice(rows, self._room))
        self._room -= len(shown)
        rest = f"This page shows {MAX_LINES:,} lines. `tracker diff` prints the rest."
        return join(shown, not self._room and next(rows, None) is not None and muted(rest))


def _more_rows(count: int) -> Markup | None:
    return muted(f"The first {MAX_ROWS:,} of {count:,}." if count > MAX_ROWS else "")


def _marked_values(value: Value) -> list[object]:
    a, b = value.texts
    if value.state is State.UNKNOWN:
        return [[a, " ", tag("small", "masked")]] * 2
    if a is not None and b is not None and min(len(a), len(b)) > 24:  # as a command or a path is
        return list(_marked(a, b))
    return [tag("i.muted", ABSENT) if text is None else text for text in (a, b)]


def _marked(old: str, new: str) -> Iterator[Markup]:
    """Each of the two, with what lies between their common start and end marked."""
    start = _shared_words(old, new)
    end = _shared_words(old[start:][::-1], new[start:][::-1])
    for text in (old, new):
        stop = len(text) - end
        middle = text[start:stop]
        is_marked = middle and (start or end)
        yield join(text[:start], tag("mark", middle) if is_marked else middle, text[stop:])


def _shared_words(a: str, b: str) -> int:
    """The length of their common start, without the part of a word at its end."""
    shared = commonprefix([a, b])  # noqa: RUF071 (they are no paths)
    goes_on = any(text[len(shared) :][:1].isalnum() for text in (a, b))
    return len(shared.rstrip(ascii_letters + digits) if goes_on else shared)


def _short(line: str) -> str:
    line = line.removesuffix("\n")
    rest = len(line) - _MAX_LINE_LENGTH
    return f"{line[:_MAX_LINE_LENGTH]}… ({rest:,} more characters)" if rest > 0 else line


def _cell(kind: str, number: object = None, text: object = None) -> Markup:
    """One format, since `tag` would take most of a long page's time."""
    return Markup('<div class="{}"><i>{}</i><span>{}</span></div>').format(
        kind, join(number), join(text)
    )


def _rows(old: list[str], new: list[str]) -> Iterator[Markup]:
    groups = LineMatcher(old, new).get_grouped_opcodes(_CONTEXT)
    for index, group in enumerate(groups):
        if index:
            yield tag("div.gap", "⋯")
        for kind, *bounds in group:
            for i, j in zip_longest(range(*bounds[:2]), range(*bounds[2:])):
                a: object = None if i is None else _short(old[i])
                b: object = None if j is None else _short(new[j])
                if kind == "replace" and isinstance(a, str) and isinstance(b, str):
                    a, b = _marked(a, b)
                left, right = ("same", "same") if kind == "equal" else ("removed", "added")
                yield Markup('<div class="row">{}{}</div>').format(
                    _cell("none") if i is None else _cell(left, i + 1, a),
                    _cell("none") if j is None else _cell(right, j + 1, b),
                )


def _patch_rows(patch: str) -> Iterator[Markup]:
    kinds = {"+": "added", "-": "removed", " ": "same"}
    for line in hunk_lines(patch):
        kind = kinds.get(line[:1])
        yield _cell(kind, None, _short(line[1:])) if kind else tag("div.gap", line)


def file_panel(setup: Setup, path: str) -> Markup:
    file = setup.files[path]
    lines = lines_of(file.text)
    rows = [_cell("same", n, _short(line)) for n, line in enumerate(lines[:MAX_LINES], 1)]
    rest = len(lines) > MAX_LINES and f"The first {MAX_LINES:,} of {len(lines):,} lines."
    note = file.note and f"{'Left out: ' if file.text is None else 'Note: '}{file.note}."
    head = tag("div.head", tag("b.path", path), tag("span.muted", note or file.role))
    body = tag("div.listing", rows, muted(rest and f"{rest} The download has them all."))
    return tag("div.changes", tag("div.file", head, body))


def setup_panel(setup: Setup, link: FileLink) -> Markup:
    def pairs(title: str, values: dict[str, str]) -> Markup | None:
        shown = table((), list(values.items()), ".pairs.short")
        return tag("section", tag("h3", title), shown) if values else None

    files = [
        [tag("a", path, href=link(setup, path)), *rest]
        for path, *rest in file_rows(setup)[:MAX_ROWS]
    ]
    listed = (
        table(("path", "role", "lines", ""), files, ".short.wrap"),
        _more_rows(len(setup.files)),
    )
    changed, room = [], MAX_LINES
    for path, file in list((setup.uncommitted or {}).items())[:MAX_ROWS]:
        rows = list(islice(_patch_rows(file.text or ""), room))
        room -= len(rows)
        note = file.note and f"left out: {file.note}"
        changed.append(
            tag("div.file", tag("div.head", tag("b.path", path), tag("span.muted", note)), rows)
        )
    rest = not room and f"The first {MAX_LINES:,} lines. The download has them all."
    title = f"Uncommitted changes in {phrases.count(len(setup.uncommitted or ()), 'file')}"
    tables = [
        bool(files) and tag("section", tag("h3", "Files"), *listed),
        pairs("Launch", setup.launch),
        pairs("Environment", setup.environment),
        pairs("Packages", setup.versions),
    ]
    return tag(
        "div.changes",
        muted(*setup.remarks()),
        tag("div.columns", tables),
        bool(changed) and tag("section", tag("h3", title), changed, muted(rest)),
    )
