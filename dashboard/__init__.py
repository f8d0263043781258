"""Streamlit pages over the store. Everything that a page shows follows from its URL."""
