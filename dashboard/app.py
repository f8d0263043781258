"""The dashboard's entry: `tracker dashboard`, or `streamlit run` on this file."""

import streamlit as st
from starlette.middleware import Middleware
from streamlit import net_util

from tracker.dashboard import (
    auth,
    chart_files,
    components,
    downloads,
    live,
    menu,
    plotly_js,
    shell,
    url,
    warm_up,
)
from tracker.errors import TrackerError
from tracker.logs.folder import is_run_id
from tracker.render.figures import style
from tracker.render.figures.panels import banner


def _colour_chips() -> None:
    """Gives the runs in a picker their dots. A label ends in the run's id, which is safe in CSS."""
    rules = [
        f'[data-tag][aria-label$=" · {run_id}"]::before '
        f'{{ content: ""; background: {live.colour(run_id)}; }}'
        for run_id in filter(is_run_id, url.texts("run"))
    ]
    if rules:
        st.html(f"<style>{''.join(rules)}</style>")


def main() -> None:
    warm_up.wait_for_imports()
    url.begin()
    icon = components.asset("icon.svg")
    st.set_page_config(page_icon=icon, layout="wide")
    pages = [
        st.Page(f"screens/{p.path}.py", title=p.title, url_path=p.path, default=p is menu.HOME)
        for p in menu.PAGES
    ]
    page = st.navigation(pages, position="hidden")
    st.html(f"<style>{style.stylesheet()}{components.asset('frame.css')}</style>")
    has_charts = next(p.has_charts for p in menu.PAGES if p.title == page.title)
    components.panel("menu", menu.bar(page.title, icon), loads_plotly=has_charts)
    try:
        live.begin(page.title)
        with chart_files.page():
            page.run()
        _colour_chips()
    except TrackerError as error:
        components.panel("failure", banner("error", "This page cannot be shown", str(error)))


# Streamlit would ask a public service for this host's address when a foreign page connects.
vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
app = st.App(
    main,
    routes=[*downloads.ROUTES, chart_files.ROUTE, plotly_js.ROUTE, *shell.ROUTES],
    middleware=[Middleware(auth.middleware)],
    lifespan=warm_up.lifespan,
)

if __name__ == "__main__":  # under Streamlit's AppTest, which has no server
    main()
