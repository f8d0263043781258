"""The dashboard behind its login: what `tracker dashboard` runs when it has a password."""

from pathlib import Path

import streamlit as st
from starlette.middleware import Middleware

from tracker import access
from tracker.dashboard.login import Login

app = st.App(Path(__file__).with_name("app.py"), middleware=[Middleware(Login, access.password())])
