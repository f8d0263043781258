"""Alembic revisions of the store's schema, which is in tracker/store/schema.py."""
