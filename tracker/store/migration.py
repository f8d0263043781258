"""Creates the database, or brings an older one to the current revision, with Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.ddl.impl import DefaultImpl
from sqlalchemy import URL, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from tracker.store import schema
from tracker.store.files import BLOCK_SIZE, STORAGE_VERSION


class _DuckDB(DefaultImpl):
    """Alembic knows no DuckDB; defining this class tells it."""

    __dialect__ = "duckdb"
    transactional_ddl = True


def upgrade(path: Path) -> None:
    settings = {
        "autoinstall_known_extensions": False,
        "storage_compatibility_version": STORAGE_VERSION,
        "default_block_size": BLOCK_SIZE,
    }
    url = URL.create("duckdb", database=str(path))
    engine = create_engine(url, poolclass=NullPool, connect_args={"config": settings})
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE SCHEMA IF NOT EXISTS internal")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(schema.MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
    except DBAPIError as error:
        raise (error.orig or error) from None  # DuckDB's own, which the store knows how to report
