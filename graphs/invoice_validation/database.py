"""The ledger's database: opening it, upgrading it, and what it notes of the runs on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from copilot_tools.journal import Journal

from . import schema
from .errors import CannotRun, LedgerUnavailable
from .invoice import Invoice
from .lookup import EVERY_ROW, hashed, keys_of_row
from .schema import (
    LEDGER_VERSION,
    decisions,
    invoice_of,
    lookup,
)

# In PostgreSQL the checkpoints share the ledger's database, and are no part of what is verified.
_CHECKPOINTS = ("checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations")
_LOCK_WAIT_SECONDS = 5


def ledger_url(location: str | Path) -> sql.URL:
    """A URL that means the same database in any process, whatever its working directory."""
    try:
        is_url = "://" in str(location)
        url = (
            sql.make_url(str(location))
            if is_url
            else sql.URL.create("sqlite", database=str(location))
        )
    except (sql.exc.ArgumentError, ValueError):
        raise CannotRun("--db is neither a file nor a valid database URL.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise CannotRun("--db must be a SQLite file or a postgresql:// URL.")
    return url.set(database=str(Path(url.database or "").resolve()))


def limit_lock_waits(connection: Any, *_: Any) -> None:
    """PostgreSQL would wait for ever for a lock. This makes it give up, as SQLite does."""
    connection.execute(f"set lock_timeout = '{_LOCK_WAIT_SECONDS}s'")
    connection.commit()


class LedgerDatabase:
    def __init__(self, location: str | Path) -> None:
        self.url = ledger_url(location)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.name = (
            self.url.database
            if self.is_sqlite
            else str(self.url.set(drivername="postgresql", query={}))
        ) or ""
        wait = {"timeout": _LOCK_WAIT_SECONDS} if self.is_sqlite else {"connect_timeout": 10}
        self.engine = sql.create_engine(self.url, connect_args=wait)
        if not self.is_sqlite:
            sql.event.listen(self.engine, "connect", limit_lock_waits)
        unwatched = [lookup.name] if self.is_sqlite else [lookup.name, *_CHECKPOINTS]
        self.journal = Journal(self.engine, exclude=unwatched)
        self._insert: Any = sqlite.insert if self.is_sqlite else postgresql.insert
        self._is_current = False

    def close(self) -> None:
        """Let go of the database. The next use opens it again."""
        self.engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except sql.exc.DBAPIError as error:
            if isinstance(error, sql.exc.IntegrityError | sql.exc.DataError):
                raise
            raise self.unavailable(error) from error

    def unavailable(self, error: Exception) -> LedgerUnavailable:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        return LedgerUnavailable(
            f"The ledger {self.name} cannot be used: {cause}. Nothing recorded is lost; "
            "put that right and run the same command again."
        )

    def prepare(self) -> None:
        """Create or upgrade the tables, install the journal, and prove that we can write."""
        with self._transaction() as connection:
            version = self._version(connection)
            if version > LEDGER_VERSION:
                raise CannotRun(
                    f"The ledger {self.name} has version {version}, and this release reads up to "
                    f"{LEDGER_VERSION}. Upgrade langgraph-copilot-tools."
                )
            if self.is_sqlite:
                connection.exec_driver_sql("pragma journal_mode = wal")
            schema.create_or_upgrade(connection, version)
            connection.execute(sql.update(decisions).where(sql.false()).values(run=None))
            self._set(connection, "version", str(LEDGER_VERSION))
            self._set(connection, "run", self._get(connection, "run") or "1")
            self._index_other_rows(connection)
        self.journal.install()
        self._is_current = True

    def _version(self, connection: sql.Connection) -> int:
        has_state = sql.inspect(connection).has_table(schema.state.name)
        return int(self._get(connection, "version") or 0) if has_state else 0

    def _upgrade(self) -> None:
        """A reader needs no right to write, unless the ledger is from an earlier release."""
        if not self._is_current:
            with self._transaction() as connection:
                self._is_current = self._version(connection) == LEDGER_VERSION
        if not self._is_current:
            self.prepare()

    def _index_other_rows(self, connection: sql.Connection) -> None:
        """Index the rows that an earlier release, or another program, has written."""
        indexed = sql.select(lookup.c.entry).where(lookup.c.key == hashed(EVERY_ROW))
        missing = sql.select(decisions.c.entry).except_(indexed)
        found = connection.execute(sql.select(decisions).where(decisions.c.entry.in_(missing)))
        rows = [dict(row) for row in found.mappings()]
        self._index(connection, [(row, invoice_of(row)) for row in rows])

    def _index(self, connection: sql.Connection, rows: Iterable[tuple[Any, Invoice]]) -> None:
        keys = [
            {"key": hashed(found), "entry": row["entry"]}
            for row, invoice in rows
            for found in set(keys_of_row(row, invoice))
        ]
        if keys:
            connection.execute(self._insert(lookup).on_conflict_do_nothing(), keys)

    def _get(self, connection: sql.Connection, name: str) -> str | None:
        query = sql.select(schema.state.c.value).where(schema.state.c.name == name)
        value: str | None = connection.scalar(query)
        return value

    def _set(self, connection: sql.Connection, name: str, value: str | None) -> None:
        statement = self._insert(schema.state).values(name=name, value=value)
        connection.execute(
            statement.on_conflict_do_update(index_elements=["name"], set_={"value": value})
        )

    @property
    def open_run(self) -> str | None:
        """The thread of a run that has begun and not ended."""
        with self._transaction() as connection:
            return self._get(connection, "open_run")

    @open_run.setter
    def open_run(self, thread: str | None) -> None:
        with self._transaction() as connection:
            self._set(connection, "open_run", thread)

    @property
    def run(self) -> int:
        """The number that the next rows get as their `run`."""
        with self._transaction() as connection:
            return int(self._get(connection, "run") or 1)

    def count_run(self) -> None:
        """What is recorded from now on belongs to the next run."""
        next_run = self.run + 1
        with self._transaction() as connection:
            self._set(connection, "run", str(next_run))

    @property
    def last_writer(self) -> str | None:
        """It changes whenever anything begins to write, and starts with that writer's name."""
        with self._transaction() as connection:
            return self._get(connection, "last_writer")

    def begin_writing(self, name: str) -> None:
        """Tell any batch that has been loaded, and not worked, that it must be loaded again."""
        self._upgrade()
        with self._transaction() as connection:
            self._set(connection, "last_writer", f"{name} {uuid4().hex}")
