"""Open a ledger for one run: hold its lock, and give the checkpointer that lives beside it."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import filelock
import sqlalchemy
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from .errors import CannotRun
from .ledger import Ledger, limit_lock_waits

_ADVISORY_LOCK = 0x1_4EDCE4


@contextmanager
def exclusive(ledger: Ledger) -> Iterator[BaseCheckpointSaver[Any]]:
    """The operating system or the server holds the lock, so it goes when a process is killed."""
    try:
        with _sqlite(ledger) if ledger.is_sqlite else _postgres(ledger) as checkpointer:
            yield checkpointer
    except Exception as error:
        psycopg = sys.modules.get("psycopg")
        database_errors = (
            sqlite3.Error,
            sqlalchemy.exc.DBAPIError,
            psycopg.Error if psycopg else (),
        )
        if isinstance(error, database_errors):
            raise ledger.unavailable(error) from error
        raise
    finally:
        ledger.close()


def _in_use(ledger: Ledger) -> CannotRun:
    return CannotRun(f"Another run is using the ledger {ledger.name}. Try again when it has ended.")


@contextmanager
def _sqlite(ledger: Ledger) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        held = filelock.FileLock(f"{ledger.name}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(ledger) from None
    except OSError as error:
        raise ledger.unavailable(error) from error
    with held:
        ledger.prepare()
        with SqliteSaver.from_conn_string(f"{ledger.name}.checkpoints") as checkpointer:
            checkpointer.setup()
            # A power cut may then lose the last checkpoints. The journal still knows their work.
            checkpointer.conn.execute("pragma synchronous = normal")
            yield checkpointer


@contextmanager
def _postgres(ledger: Ledger) -> Iterator[BaseCheckpointSaver[Any]]:
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    url = ledger.url.set(drivername="postgresql").render_as_string(hide_password=False)
    options: dict[str, Any] = {"prepare_threshold": 0, "row_factory": psycopg.rows.dict_row}
    with psycopg.connect(url, autocommit=True, connect_timeout=10, **options) as connection:
        limit_lock_waits(connection)
        try:  # a short wait, since the server takes a moment to notice a client that was killed
            connection.execute("select pg_advisory_lock(%s)", [_ADVISORY_LOCK])
        except psycopg.errors.LockNotAvailable:
            raise _in_use(ledger) from None
        ledger.prepare()
        checkpointer = PostgresSaver(connection)
        checkpointer.setup()
        yield checkpointer
