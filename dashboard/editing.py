"""Renames, tags, notes and archiving, for those who may write in the data folder."""

import csv
import io
import os
from collections.abc import Iterable
from typing import Any

import streamlit as st

from tracker.dashboard import live

READ_ONLY = "You may only read this data folder."


def may_edit(run_ids: Iterable[str]) -> bool:
    return all(os.access(live.feed().data.run(run_id).path, os.W_OK) for run_id in run_ids)


def apply(run_ids: Iterable[str], **changes: Any) -> None:
    feed = live.feed()
    for run_id in run_ids:
        feed.data.run(run_id).edit(**changes)
    feed.runs(changed=True)


def _tags_input(tags: list[str]) -> list[str]:
    """Plain text, since a multiselect drops what was typed without Enter."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(tags)
    typed = st.text_input("Tags", line.getvalue(), placeholder="Separated by commas")
    if typed == line.getvalue():
        return tags
    cells = next(csv.reader([typed], skipinitialspace=True), [])
    return list(dict.fromkeys(filter(None, map(str.strip, cells))))


def edit_button(run_id: str) -> None:
    if not may_edit([run_id]):
        st.button("Edit", disabled=True, help=READ_ONLY)
        return
    about = live.feed().store.run(run_id)
    before = {
        "name": about.name,
        "tags": about.tags,
        "notes": about.notes or "",
        "archived": about.archived,
    }
    with st.popover("Edit"), st.form(f"edit-{run_id}", border=False, width=340):
        after = {
            "name": st.text_input("Name", about.name).strip() or about.name,
            "tags": _tags_input(about.tags),
            "notes": st.text_area("Notes", about.notes or ""),
            "archived": st.checkbox("Archived", about.archived),
        }
        if st.form_submit_button("Save", type="primary") and after != before:
            apply([run_id], **{key: value for key, value in after.items() if value != before[key]})
            st.rerun()
