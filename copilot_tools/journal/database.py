"""Run the journal's own transactions, from any thread, on a sync or an async engine."""

import asyncio
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import Context
from math import inf
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Pool, QueuePool, StaticPool
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.util import greenlet_spawn
from tenacity import Retrying, retry_if_exception, stop_after_delay

from .._errors import SetupError
from ..verify.worlds.postgres import sqlstate
from ..verify.worlds.recording import writers
from .capture.engine import DIALECTS, Capture
from .capture.gates import Gate
from .capture.threads import follow_threads
from .counters import Counters
from .postgres.store import PostgresStore
from .sqlite.store import SqliteStore
from .store import Store

T = TypeVar("T")
PATIENCE = 330.0
"""How many seconds a lock or a full pool is waited for. It outlasts another process's attempt."""
OUTAGE_PATIENCE = 10.0
"""The same for a database that cannot be reached."""
# Serialization failure, deadlock, and lock timeout.
_PASSING = ("40001", "40P01", "55P03")
_NOT_PERMITTED = "42501"


class NotPermitted(SetupError):
    """The engine's role lacks a right that the journal needs."""


def is_passing(error: BaseException) -> bool:
    """Whether another transaction was in the way, so that trying again may work."""
    cause = getattr(error, "orig", error)
    name = getattr(cause, "sqlite_errorname", "")
    is_busy = name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
    return is_busy or sqlstate(cause) in _PASSING or isinstance(error, PoolTimeout)


def is_refusal(error: BaseException) -> bool:
    """Whether a constraint, a trigger or a missing right has stopped a statement."""
    state = sqlstate(getattr(error, "orig", None)) or ""
    is_interrupted = state.startswith(("08", "57")) or getattr(
        error, "connection_invalidated", False
    )
    return isinstance(error, DBAPIError) and not is_interrupted and not is_passing(error)


def persistently(work: Callable[[], T]) -> T:
    """Try again while another transaction is in the way. The driver waits between the tries."""
    try:
        return work()  # most often it works, and setting up the retries would take longer
    except Exception as error:
        if not is_passing(error):
            raise
    retrying = Retrying(
        retry=retry_if_exception(is_passing), stop=stop_after_delay(PATIENCE), reraise=True
    )
    return retrying(work)


class _Unreachable(Exception):
    """The database could not be reached, and nothing was committed. Its cause says why."""


class Database:
    """The user's engine, as the journal uses it."""

    def __init__(self, given: Any, exclude: Iterable[str], counters: Counters) -> None:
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
        self.counters = counters
        first = self.capture.database
        self.pool_places: Gate = first.pool_places if first else Gate(_places_in(engine.pool))
        self._own_engine = engine
        self._loop: asyncio.AbstractEventLoop | None = None
        if engine.dialect.is_async:
            # An async connection belongs to one event loop, so ours have a pool and a loop apart.
            pool = engine.pool if self.has_one_connection else engine.pool.recreate()
            self._own_engine = Engine(pool, engine.dialect, engine.url)
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], daemon=True).start()
            weakref.finalize(self, _stop, self._loop, None if pool is engine.pool else pool)
        self.capture.database = first or self
        follow_threads()

    def call(self, work: Callable[[Engine], T], context: Context | None = None) -> T:
        """Call `work` with an engine that can be used as a sync one, by default in no context."""
        context = Context() if context is None else context
        if self._loop is None:
            return context.run(work, self.engine)
        call = greenlet_spawn(work, self._own_engine)
        return context.run(asyncio.run_coroutine_threadsafe, call, self._loop).result()

    def connect(self) -> Connection:
        """Inside `call`: a connection. Call it through `patiently`."""
        try:
            connection = self._own_engine.connect()
        except (OperationalError, InterfaceError, OSError) as error:
            raise _Unreachable from error
        if self._own_engine.pool.dispatch.checkout and not self.is_sqlite:
            connection.connection.commit()  # a listener's `SET` has begun a transaction
        return connection

    def store_on(
        self, connection: Connection, exclude: frozenset[str], counters: Counters
    ) -> Store:
        recorder = self.capture.recorder(connection.connection)

        def batch(statements: Sequence[str]) -> list[list[Any]]:
            """SQLAlchemy would double the cost of a short query, so it gets only the errors."""
            try:
                return recorder.run_all(statements)
            except BaseException as error:
                # It raises the error as SQLAlchemy's, and drops a connection that is lost.
                connection._handle_dbapi_exception(error, "; ".join(statements), None, None, None)

        kind = SqliteStore if self.is_sqlite else PostgresStore
        return kind(connection, exclude, counters, batch)

    def read(self, work: Callable[[Store], T]) -> T:
        """Give `work` a view of the database. In an atomic attempt, that has its writes too."""
        return self._here(work, write=False)

    def write(self, work: Callable[[Store], T]) -> T:
        """Run `work` in a transaction, and commit it. It may be run more than once."""
        return self._here(work, write=True)

    def _here(self, work: Callable[[Store], T], *, write: bool) -> T:
        scope: Any = writers.get().get(self.capture.installation or "")
        if scope is None or scope.access is None:
            return self.alone(work, write=write)
        with refusals_named():
            result: T = scope.access.transaction.for_the_journal(scope, self, work, write=write)
        return result

    def alone(self, work: Callable[[Store], T], *, write: bool = False) -> T:
        """Run `work` in a transaction of its own. One that only reads sees a single moment."""
        # SQLite lets writers poll for its one lock, so the fewer that compete, the better.
        takes_turns = self.is_sqlite and (write or self.has_one_connection)
        is_async = self.engine.dialect.is_async

        def once(_: Engine) -> T:
            turn = self.capture.writers.briefly(is_async=is_async) if takes_turns else nullcontext()
            with ExitStack() as stack:
                if self.has_one_connection:  # closing it rolls back whoever has it
                    stack.enter_context(turn)
                connection = stack.enter_context(self.connect())
                if not self.has_one_connection:
                    stack.enter_context(turn)
                return self._in_transaction(connection, work, write)

        with refusals_named():
            return self.patiently(lambda: self.call(once))

    def _in_transaction(self, connection: Connection, work: Callable[[Store], T], write: bool) -> T:
        connection.execution_options(no_parameters=True)
        recorder = self.capture.recorder(connection.connection)
        store = self.store_on(connection, self.exclude, self.counters)
        recorder.is_journals_own = True
        try:
            try:
                store.begin(write=write)
                result = work(store)
                store.flush()
            except DBAPIError as error:
                if error.connection_invalidated:
                    raise _Unreachable from error
                raise
            if write:
                store.commit()
        finally:
            recorder.is_journals_own = False
            store.end()
        return result

    def patiently(self, work: Callable[[], T]) -> T:
        """Try again while the database is locked, the pool is full, or a short outage lasts."""
        began = time.monotonic()
        while True:
            try:
                return work()
            except _Unreachable as error:
                # An address that has never worked is a mistake, and no outage.
                is_outage = self.capture.installation is not None
                if not is_outage or time.monotonic() - began > OUTAGE_PATIENCE:
                    raise (error.__cause__ or error) from None
            except (DBAPIError, PoolTimeout) as error:
                if not is_passing(error) or time.monotonic() - began > PATIENCE:
                    raise
            time.sleep(random.uniform(0.01, 0.1))

    def installation(self) -> str:
        """The id of this database's journal. It raises if none is installed."""
        if self.capture.installation is None:
            self.capture.installation = self.read(Store.installation)
        return self.capture.installation


@contextmanager
def refusals_named() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        if sqlstate(error.orig) != _NOT_PERMITTED:
            raise
        cause = str(error.orig).partition("\n")[0]
        raise NotPermitted(
            f"The journal's role lacks a right: {cause}. It must be able to read the recorded "
            "tables, and needs the grants in docs/reference/journal.md. If it has those, call "
            "journal.install() again as the owner."
        ) from None


def _places_in(pool: Pool) -> float:
    """How many connections attempts may hold at once. One is left for all other work."""
    overflow = getattr(pool, "_max_overflow", -1)
    if not isinstance(pool, QueuePool) or overflow < 0 or not pool.size():
        return inf
    return float(max(1, pool.size() + overflow - 1))


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, pool: Pool | None) -> None:
    async def close() -> None:
        if pool:
            await greenlet_spawn(pool.dispose)
        loop.stop()

    asyncio.run_coroutine_threadsafe(close(), loop)
