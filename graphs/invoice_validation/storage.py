"""One batch at a time has a ledger: its lock, and the checkpointer that lives beside it.

A finished run deletes its checkpoints. On PostgreSQL, give the ledger a database of its own, since
the journal puts a trigger on every table there.
"""

import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import filelock
import sqlalchemy
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from .database import limit_lock_waits
from .errors import CannotRun
from .ledger import Ledger

_ADVISORY_LOCK = 0x1_4EDCE4
POLL_SECONDS = 0.05


class InUse(CannotRun):
    """Another batch has the ledger."""


@contextmanager
def _as_unavailable(ledger: Ledger) -> Iterator[None]:
    try:
        yield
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


def _connect(ledger: Ledger) -> Any:
    import psycopg

    url = ledger.url.set(drivername="postgresql").render_as_string(hide_password=False)
    options: dict[str, Any] = {"prepare_threshold": 0, "row_factory": psycopg.rows.dict_row}
    connection = psycopg.connect(url, autocommit=True, connect_timeout=10, **options)
    limit_lock_waits(connection)
    return connection


def try_lock(ledger: Ledger) -> ExitStack:
    """Take the ledger's lock until the result is closed, or raise `InUse`.

    The operating system or the server holds the lock, so it goes when a process is killed.
    """
    in_use = InUse(f"Another run is using the ledger {ledger.name}. Try again when it has ended.")
    with ExitStack() as held, _as_unavailable(ledger):
        if ledger.is_sqlite:
            try:
                lock = filelock.FileLock(f"{ledger.name}.lock", thread_local=False)
                held.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise in_use from None
            except OSError as error:
                raise ledger.unavailable(error) from error
        else:
            connection = held.enter_context(_connect(ledger))
            query = "select pg_try_advisory_lock(%s) as is_ours"
            if not connection.execute(query, [_ADVISORY_LOCK]).fetchone()["is_ours"]:
                raise in_use
        return held.pop_all()


def lock(ledger: Ledger, seconds: float) -> ExitStack:
    """As `try_lock`, after waiting up to this long."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return try_lock(ledger)
        except InUse:
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


@contextmanager
def exclusive(ledger: Ledger) -> Iterator[BaseCheckpointSaver[Any]]:
    """Hold the ledger for a whole command, and give its checkpointer."""
    # A server takes a moment to notice a client that was killed.
    with lock(ledger, 0 if ledger.is_sqlite else 3), _as_unavailable(ledger), ExitStack() as stack:
        stack.callback(ledger.close)
        ledger.prepare()
        yield _checkpointer(ledger, stack)


def _checkpointer(ledger: Ledger, stack: ExitStack) -> BaseCheckpointSaver[Any]:
    if ledger.is_sqlite:
        saver = stack.enter_context(SqliteSaver.from_conn_string(f"{ledger.name}.checkpoints"))
        saver.setup()
        # A power cut may then lose the last checkpoints. The journal still knows their work.
        saver.conn.execute("pragma synchronous = normal")
        return saver
    from langgraph.checkpoint.postgres import PostgresSaver

    postgres = PostgresSaver(stack.enter_context(_connect(ledger)))
    postgres.setup()
    return postgres
