"""Runs the revisions on the connection that tracker.store.migration hands over."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table_schema="internal"
)
with context.begin_transaction():
    context.run_migrations()
