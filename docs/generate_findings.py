"""Writes the table of kinds in docs/findings.md: `python -m docs.generate_findings`."""

import re
from pathlib import Path

from tracker.detectors.catalogue import KINDS

PAGE = Path(__file__).with_name("findings.md")
_HEADER = "| Kind | What it means | What to do first |\n|---|---|---|\n"


def page() -> str:
    text, table = PAGE.read_text(encoding="utf-8"), _HEADER
    pages = {
        heading: path.relative_to(PAGE.parent).as_posix()
        for path in (PAGE, *PAGE.with_suffix("").glob("*.md"))
        for heading in re.findall(r"^## (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    for name, kind in KINDS.items():
        link = f"[`{name}`]({pages[name]}#{name})" if name in pages else f"`{name}`"
        table += f"| {link} | {kind.meaning} | {kind.remedy} |\n"
    return re.sub(re.escape(_HEADER) + r"(\|.*\n)*", lambda _: table, text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
