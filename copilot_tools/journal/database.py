"""Run the journal's own transactions, from any thread, on a sync or an async engine."""

import asyncio
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from contextvars import Context
from typing import Any, TypeVar

from sqlalchemy import Engine, Pool, StaticPool
from sqlalchemy.exc import DBAPIError
from sqlalchemy.util import greenlet_spawn

from ..verify.worlds.postgres import sqlstate
from .capture.engine import DIALECTS, Capture
from .postgres.store import PostgresStore
from .sqlite.store import SqliteStore
from .store import Store

T = TypeVar("T")
PATIENCE = 60.0
"""How many seconds a transaction is tried again for, while the database is locked."""
# Serialization failure, deadlock, and lock timeout.
_PASSING = ("40001", "40P01", "55P03")


def is_passing(error: DBAPIError) -> bool:
    """Whether another transaction was in the way, so that trying again may work."""
    name = getattr(error.orig, "sqlite_errorname", "")
    return sqlstate(error.orig) in _PASSING or name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


class Database:
    """The user's engine, as the journal uses it."""

    def __init__(self, given: Any, exclude: Iterable[str]) -> None:
        engine = getattr(given, "sync_engine", given)
        if not isinstance(engine, Engine):
            raise TypeError(
                "A journal needs the SQLAlchemy engine that the tools use, not a "
                f"{type(given).__name__}. Make one with sqlalchemy.create_engine(url)."
            )
        if engine.dialect.name not in DIALECTS:
            raise ValueError(f"A journal needs SQLite or PostgreSQL, not {engine.dialect.name}.")
        self.exclude = frozenset([exclude] if isinstance(exclude, str) else exclude)
        self.engine = engine
        self.capture = Capture.of(engine)
        self.is_sqlite = engine.dialect.name == "sqlite"
        self.has_one_connection = isinstance(engine.pool, StaticPool)
        # SQLite lets writers poll for its one lock, so the fewer that compete, the better.
        self._turn = threading.Lock() if self.is_sqlite else nullcontext()
        self._loop: asyncio.AbstractEventLoop | None = None
        if engine.dialect.is_async:
            # An async connection belongs to one event loop, so ours have a pool and a loop apart.
            pool = engine.pool if self.has_one_connection else engine.pool.recreate()
            self._own_engine = Engine(pool, engine.dialect, engine.url)
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
            weakref.finalize(self, _stop, self._loop, None if pool is engine.pool else pool)

    def call(self, work: Callable[[Engine], T]) -> T:
        """Call `work` with an engine that can be used as a sync one, outside any scope."""
        if self._loop is None:
            return Context().run(work, self.engine)
        call = greenlet_spawn(work, self._own_engine)
        return Context().run(asyncio.run_coroutine_threadsafe, call, self._loop).result()

    def read(self, work: Callable[[Store], T]) -> T:
        """Give `work` a view of the database at one moment."""
        return self._persistently(work, write=False)

    def write(self, work: Callable[[Store], T]) -> T:
        """Run `work` in a transaction, and commit it. It may be run more than once."""
        return self._persistently(work, write=True)

    def _persistently(self, work: Callable[[Store], T], *, write: bool) -> T:
        def once(engine: Engine) -> T:
            with engine.connect() as connection:
                connection.execution_options(no_parameters=True)
                recorder = self.capture.recorder(connection.connection)
                store = (SqliteStore if self.is_sqlite else PostgresStore)(connection, self.exclude)
                recorder.is_journals_own = True
                try:
                    store.begin(write=write)
                    result = work(store)
                    if write:
                        store.commit()
                finally:
                    recorder.is_journals_own = False
                    store.end()
                return result

        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                with self._turn if write or self.has_one_connection else nullcontext():
                    return self.call(once)
            except DBAPIError as error:
                if not is_passing(error) or time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(0.01, 0.1))

    def installation(self) -> str:
        """The id of this database's journal. It raises if none is installed."""
        if self.capture.installation is None:
            self.capture.installation = self.read(Store.installation)
        return self.capture.installation


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, pool: Pool | None) -> None:
    async def close() -> None:
        if pool:
            await greenlet_spawn(pool.dispose)
        loop.stop()

    asyncio.run_coroutine_threadsafe(close(), loop)
