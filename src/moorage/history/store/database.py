"""Opens SQLite or PostgreSQL by URL, migrates it, and gives transactions whose errors hold no password."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, event, text
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from moorage.errors import InputError, MoorageError
from moorage.history.store.schema import VERSION_TABLE

REVISION = "1"

_EXAMPLES = "postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:////PATH/history.db"
_MIGRATION_LOCK = int.from_bytes(b"moorage")
_PATIENCE_SECONDS = 60
# Without these, a server that has vanished holds the thread for a quarter of an hour.
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "20000",
    "application_name": "moorage",
}


class DatabaseError(MoorageError):
    """The database cannot be reached, or has refused."""


class Database:
    def __init__(self, url: str) -> None:
        """It does not connect yet."""
        self._url = _parsed(url)
        self.is_sqlite = self._url.drivername == "sqlite"
        self.engine = sqlalchemy.create_engine(self._url, hide_parameters=True, pool_pre_ping=True)
        if self.is_sqlite:
            event.listen(self.engine, "connect", _prepare_sqlite)

    def close(self) -> None:
        self.engine.dispose()

    def migrate(self) -> None:
        """All of it lands, or none."""
        with self.writing() as connection:
            if not self.is_sqlite:
                connection.execute(text("SET LOCAL statement_timeout = 0"))
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            if self._revision(connection) == REVISION:
                return
            from alembic import command, config

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", f"{__package__}:migrations")
            command.upgrade(settings, REVISION)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._connected() as connection:
            if self.is_sqlite:
                # Readers then never hold up the writer.
                connection.execute(text("PRAGMA journal_mode = WAL"))
                connection.execute(text("BEGIN IMMEDIATE"))
            else:
                # A leader that freezes here must not keep its lock from the next.
                for limit in ("idle_in_transaction_session_timeout", "statement_timeout"):
                    connection.execute(text(f"SET LOCAL {limit} = '{_PATIENCE_SECONDS}s'"))
            yield connection
            connection.commit()

    @contextlib.contextmanager
    def reading(self, *, seconds: int | None = None) -> Iterator[Connection]:
        """One snapshot. It migrates nothing, so an account that may only read will do."""
        if self.is_sqlite and not Path(self._url.database or "").is_file():
            raise DatabaseError(f"there is no history at {self._url.database}")
        with self._connected() as connection:
            if self.is_sqlite:
                connection.execute(text("BEGIN"))
            else:
                connection.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
                if seconds:
                    connection.execute(text(f"SET LOCAL statement_timeout = '{seconds}s'"))
            if self._revision(connection) != REVISION:
                raise DatabaseError("history's database has no tables yet. The controller makes them.")
            yield connection

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise DatabaseError(f"history's database: {' '.join(str(cause).split())}") from error

    def _revision(self, connection: Connection) -> str | None:
        if not sqlalchemy.inspect(connection).has_table(VERSION_TABLE):
            return None
        revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if revision and int(revision) > int(REVISION):
            raise DatabaseError(f"history's database is of a later version of Moorage (revision {revision})")
        return revision


def _parsed(written: str) -> sqlalchemy.URL:
    """No message repeats the URL, which may hold a password."""
    try:
        url = sqlalchemy.make_url(written.strip())
    except (ArgumentError, ValueError):
        raise InputError(f"history's URL cannot be read. Write {_EXAMPLES}.") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise InputError("history's URL has two @. Write the one in the password as %40.")
        return url.set(drivername="postgresql+psycopg", query=_POSTGRESQL_DEFAULTS | dict(url.query))
    if url.drivername != "sqlite" or url.host or url.database in (None, "", ":memory:"):
        raise InputError(f"history's URL is neither PostgreSQL's nor an SQLite file's. Write {_EXAMPLES}.")
    return url


def _prepare_sqlite(connection: Any, _: object) -> None:
    # Python's driver would begin no transaction before a SELECT or a CREATE, so `Database` begins each.
    connection.isolation_level = None
