"""The dashboard's entry: `tracker dashboard`, or `streamlit run` on this file."""

import streamlit as st

from tracker.dashboard import elements, live, login
from tracker.errors import TrackerError
from tracker.figures.panels import banner

PAGES = {
    "runs": "Runs",
    "run": "Overview",
    "metrics": "Metrics",
    "ranks": "Ranks",
    "hang": "Hang",
    "logs": "Logs",
    "system": "System",
    "compare": "Compare",
    "sql": "SQL",
}


def main() -> None:
    icon = elements.asset("icon.svg")
    st.set_page_config(page_icon=icon, layout="wide")
    st.logo(icon)
    pages = [
        st.Page(f"screens/{name}.py", title=title, url_path=name, default=name == "runs")
        for name, title in PAGES.items()
    ]
    current = st.navigation(pages, position="top")
    elements.install_styles()
    try:
        login.require()
        live.begin()
        current.run()
    except TrackerError as error:
        elements.panel("failure", banner("error", "This page cannot be shown", str(error)))


if __name__ == "__main__":
    main()
