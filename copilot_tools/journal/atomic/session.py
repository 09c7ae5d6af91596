"""The one connection of an atomic attempt, and the tools' transactions on it.

A tool's first transaction that writes is the real one, and is left open. Each later one is a
savepoint. One call at a time may use a session, through `call`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

from sqlalchemy import Connection

from ...verify.worlds.recording import writers
from ..approval.commits import judged_commit
from ..capture.recorder import Recorder
from ..capture.scopes import Scope
from ..database import Database, persistently
from ..errors import raise_if_refusal
from ..store import Store
from .clients import Client, Request

T = TypeVar("T")
TOOL = "copilot_tools_tool"
_OWN = "copilot_tools_own"


def call(database: Database, work: Callable[[], T]) -> T:
    """Do work on the engine's real connections, with all else of the caller's context."""
    context = copy_context()
    context.run(writers.set, {})
    return database.call(lambda _: work(), context)


class _Savepoint:
    """Stands for the connection, where the rules end a tool's transaction and leave a note."""

    def __init__(self, recorder: Recorder) -> None:
        self._query = recorder.query

    def rollback(self) -> None:
        self._query(f"rollback to {TOOL}")

    def commit(self) -> None:
        self._query(f"release {TOOL}")
        self._query(f"savepoint {TOOL}")


class Session(ABC):
    """What both databases share."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self.database = database
        self.connection = connection.execution_options(no_parameters=True)
        self.recorder = database.capture.recorder(connection.connection)
        self.recorder.is_journals_own = self.recorder.is_in_attempt = True
        self.has_writes = False
        """Whether the real transaction is open for writes that tools have committed."""
        self.has_locks = False
        """Whether a statement of the real transaction has taken any."""
        self.began_at: float | None = None
        """If the real transaction is open, when it took its first locks, or else began."""
        self.targets = set[str]()
        """The names of the tables that tools have written to directly."""

    def call(self, work: Callable[[], T]) -> T:
        return call(self.database, work)

    def store(self, scope: Scope) -> Store:
        store = self.database.store_on(self.connection, scope.exclude, scope.counters)
        store.is_nested = True
        return store

    @abstractmethod
    def prepare(self, request: Request, scope: Scope) -> None:
        """Get the connection ready for a statement of the tool whose turn it is."""

    @abstractmethod
    def begin_writing(self) -> None:
        """Open the real transaction, unless it is open."""

    @abstractmethod
    def _commit_tool(self, keep: Callable[[], None]) -> None:
        """End the tool's transaction well. If its writes must be held, that is done by `keep`."""

    @abstractmethod
    def _after_release(self) -> None:
        """End what a real commit would have ended."""

    def _before_savepoint(self) -> None:  # noqa: B027
        """Do what `_after_release` has left until more writes might follow."""

    @abstractmethod
    def _commit(self) -> None:
        """Make the real commit."""

    @abstractmethod
    def read_in_between(self, client: Client, request: Request) -> None:
        """Read while another client is in the middle of its transaction."""

    @abstractmethod
    def is_broken_by(self, error: BaseException) -> bool:
        """Whether the error has ended the real transaction."""

    @abstractmethod
    def commits_each_statement(self, client: Client) -> bool:
        """Whether the client is in autocommit mode."""

    @abstractmethod
    def must_take_turns(self, client: Client, request: Request) -> bool:
        """Whether the statement must wait until no other such attempt is under way."""

    def cancel(self) -> None:
        """From any thread: stop the statement that is running."""
        self.recorder.cancel_statement()

    def longest_hold(self, limit: float) -> float:
        """For how many seconds the real transaction may stay open."""
        return limit

    def begin_tool(self, client: Client) -> None:
        recorder = self.recorder
        recorder.end_transaction()
        if self.has_writes:
            self._before_savepoint()
            recorder.query(f"savepoint {TOOL}")
        recorder.boundary = _Savepoint(recorder) if self.has_writes else recorder.connection

    def run(self, request: Request, scope: Scope) -> None:
        try:
            self.prepare(request, scope)
            request.run(self.recorder.connection)
        except Exception as error:
            raise_if_refusal(error, scope.refusal)
            raise
        if not (self.has_locks or self.has_writes or request.only_reads):  # it may have waited
            self.has_locks = True
            self.began_at = self.began_at and time.monotonic()
        self.targets |= request.statement.targets

    def by_the_tool(self, store: Store, scope: Scope) -> str:
        """A condition for the entries of the tool's open transaction."""
        mark = self.recorder.mark_of_transaction
        return f"{store.under(scope.path)} and {store.position}(scope, '{mark}') > 0"

    def has_tool_written(self, scope: Scope) -> bool:
        """Whether the open transaction has entries, as a `select` of a function can give it."""
        if not self.recorder.mark_of_transaction:
            return False
        store = self.store(scope)
        return store.has_entries(self.by_the_tool(store, scope))

    def commit_tool(self) -> None:
        """If this raises, the caller must roll the tool's transaction back."""
        recorder = self.recorder

        def release() -> None:
            if self.has_writes:
                recorder.query(f"release {TOOL}")
            self.has_writes = True
            self._after_release()

        self._commit_tool(lambda: judged_commit(recorder, self.connection.dialect, release))

    def roll_back_tool(self) -> None:
        if self.has_writes:
            self.recorder.query(f"rollback to {TOOL}")
            self.recorder.query(f"release {TOOL}")
            self.recorder.end_transaction()
        else:
            self.roll_back()

    def read(self, work: Callable[[Store], T], scope: Scope) -> T:
        """Do the journal's own reading inside the real transaction. `work` must not write."""
        self._begin_in_sqlalchemy()
        try:
            return self.in_savepoint(work, scope)
        finally:
            if self.began_at is None:
                self.roll_back()

    def write(self, work: Callable[[Store], T], scope: Scope) -> T:
        """Do the journal's own writing inside the real transaction, and let the tools go on."""
        self.begin_writing()
        self._before_savepoint()
        try:
            result = self.in_savepoint(work, scope)
        finally:
            self.recorder.end_transaction()
        self.has_writes = True
        self._after_release()
        return result

    def in_savepoint(self, work: Callable[[Store], T], scope: Scope) -> T:
        """Do work of the journal's own, all of it or none."""
        store = self.store(scope)
        store.execute_later(f"savepoint {_OWN}")
        try:
            with store.with_own_settings():
                result = work(store)
            store.query(f"release {_OWN}")
        except BaseException:
            with suppress(Exception):  # the savepoint may not have been made yet
                store.flush()
            self._roll_back_own()
            raise
        return result

    def _roll_back_own(self) -> None:
        with suppress(Exception):  # the error that has broken the connection says more
            self.recorder.query(f"rollback to {_OWN}")
            self.recorder.query(f"release {_OWN}")

    def commit(self) -> None:
        self.recorder.end_transaction()
        self._commit()
        self._note_end()

    def roll_back(self) -> None:
        self._note_end()
        self.connection.rollback()
        self.recorder.connection.rollback()  # SQLAlchemy does not know of a driver's own BEGIN
        self.recorder.end_transaction()

    def _begin_in_sqlalchemy(self) -> None:
        """Now, since the engine's own `begin` listeners could not run inside a transaction."""
        if not self.connection.in_transaction():
            persistently(self.connection.begin)

    def _note_begin(self) -> None:
        self.began_at = self.began_at or time.monotonic()

    def _note_end(self) -> None:
        self.has_writes = False
        self.has_locks = False
        self.began_at = None
        self.targets = set()

    def close(self) -> None:
        """Roll back, and give the connection to the pool. A broken one is dropped."""
        recorder = self.recorder
        try:
            self.roll_back()
        except Exception:
            self.connection.invalidate()
        finally:
            recorder.is_journals_own = recorder.is_in_attempt = False
            recorder.boundary = recorder.connection
            self.connection.close()


def driver_error(error: BaseException) -> Any:
    """The driver's own error, whether or not SQLAlchemy has wrapped it."""
    return getattr(error, "orig", None) or error
