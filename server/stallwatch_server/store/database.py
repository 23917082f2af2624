"""Connecting to SQLite or PostgreSQL, migrating, and writing. Everything here blocks."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError

from stallwatch_server.errors import SetupError
from stallwatch_server.headlines import printable
from stallwatch_server.store import schema

Row = dict[str, Any]
Changes = Mapping[tuple[sql.Table, str], Row | None]
"""By table and id; ``None`` deletes."""

_revisions = sql.Table(
    "alembic_version", sql.MetaData(), sql.Column("version_num", sql.String(32), primary_key=True)
)
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 15}


def _tune_sqlite(connection: Any, _: object) -> None:
    # Left to itself the driver commits each CREATE, and a kill would leave half a schema.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _engine(url: str | None, data_dir: Path) -> sql.Engine:
    advice = "database: should be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"
    default = sql.URL.create("sqlite", database=str(data_dir / "stallwatch.db"))
    try:
        address = sql.make_url(url) if url else default
    except (ArgumentError, ValueError):
        raise SetupError(advice) from None
    if address.get_backend_name() == "sqlite" and address.database:
        engine = sql.create_engine(address.set(drivername="sqlite"), hide_parameters=True)
        sql.event.listen(engine, "connect", _tune_sqlite)
        sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine
    if address.get_backend_name() not in ("postgres", "postgresql"):
        raise SetupError(advice)
    try:
        return sql.create_engine(
            address.set(drivername="postgresql+psycopg"),
            hide_parameters=True,
            pool_pre_ping=True,
            connect_args=_POSTGRES_TIMEOUTS,
        )
    except ImportError:
        raise SetupError("PostgreSQL needs its driver: pip install 'psycopg[binary]'") from None


def migrate(connection: sql.Connection) -> None:
    """Raises ``SetupError`` for a revision that this release has never heard of."""
    from alembic import command, util
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "stallwatch_server.store:migrations")
    try:
        command.upgrade(config, "head")
    except util.CommandError:
        found = printable(str(connection.scalar(sql.select(_revisions))))
        raise SetupError(
            f"the database was written by a newer stallwatch (revision {found}; this one knows up "
            f"to {schema.REVISION}). Upgrade stallwatch, or give it another database."
        ) from None


class Database:
    def __init__(self, url: str | None, data_dir: Path) -> None:
        self.engine = _engine(url, data_dir)

    def prepare(self) -> None:
        try:
            with self.engine.begin() as connection:
                if not sql.inspect(connection).has_table(_revisions.name):
                    # Each embedded server starts empty, and need not wait for Alembic to load.
                    schema.metadata.create_all(connection)
                    _revisions.create(connection)
                    connection.execute(_revisions.insert().values(version_num=schema.REVISION))
                elif connection.scalar(sql.select(_revisions)) != schema.REVISION:
                    migrate(connection)
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                raise SetupError(
                    f"{self.engine.url.database} is damaged ({error.orig}). "
                    "Restore it from a backup, or move it aside to start afresh."
                ) from None
            raise

    def write(self, changes: Changes) -> None:
        """All or nothing."""
        dialect = importlib.import_module(f"sqlalchemy.dialects.{self.engine.dialect.name}")
        with self.engine.begin() as connection:
            for (table, key), row in changes.items():
                if row is None:
                    connection.execute(table.delete().where(table.c.id == key))
                    continue
                # An id that was claimed while the database was away must not displace its owner.
                same_owner = table.c.owner == row["owner"] if "owner" in row else None
                connection.execute(
                    dialect.insert(table)
                    .values(id=key, **row)
                    .on_conflict_do_update(index_elements=["id"], set_=row, where=same_owner)
                )

    def explain(self, error: Exception) -> str:
        """One line, without the password."""
        reason = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
        password = self.engine.url.password
        return printable(reason.replace(password, "***") if password else reason)
