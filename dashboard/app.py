"""The dashboard's entry: `tracker dashboard`, or `streamlit run` on this file."""

import streamlit as st
from starlette.middleware import Middleware
from streamlit import net_util

from tracker.dashboard import auth, components, live, url
from tracker.errors import TrackerError
from tracker.render.figures import style
from tracker.render.figures.panels import banner

# By URL path, which is also the script in `screens`.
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
    url.begin()
    icon = components.asset("icon.svg")
    st.set_page_config(page_icon=icon, layout="wide")
    st.logo(icon)
    pages = [
        st.Page(f"screens/{name}.py", title=title, url_path=name, default=name == "runs")
        for name, title in PAGES.items()
    ]
    page = st.navigation(pages, position="top")
    st.html(f"<style>{style.stylesheet()}{components.asset('frame.css')}</style>")
    try:
        live.begin(page.title)
        page.run()
    except TrackerError as error:
        components.panel("failure", banner("error", "This page cannot be shown", str(error)))


# Streamlit would ask a public service for this host's address when a foreign page connects.
vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
app = st.App(main, middleware=[Middleware(auth.middleware)])

if __name__ == "__main__":  # under Streamlit's AppTest, which has no server
    main()
