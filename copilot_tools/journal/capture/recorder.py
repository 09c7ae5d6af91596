"""Tell the database which scope a connection's statements belong to, and guard its commits."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..errors import GIVEN_UP, REFUSAL_MARK, Refused, not_recordable
from .scopes import Scope
from .statements import Statement


class Boundary(Protocol):
    """Ends a tool's transaction. Another follows it, as on a DB-API connection."""

    def commit(self) -> None: ...

    def rollback(self) -> None: ...


class Recorder(ABC):
    """The journal's state for one driver connection."""

    entries_table: str
    plain_rows: Any = None
    """The driver's row factory for tuples."""

    def __init__(self, connection: Any, driver: Any) -> None:
        self.connection = connection
        self.driver = driver
        self._cursor = connection.cursor()
        if getattr(self._cursor, "row_factory", None):  # the user's may give anything
            self._cursor.row_factory = self.plain_rows
        self.scope: Scope | None = None
        """The scope that the database has been told of, for the present transaction."""
        self.wrote: set[Scope] = set()
        self.guarded: dict[Scope, None] = {}
        """The scopes with rules that the present transaction has been in."""
        self.mark_of_transaction = ""
        """Ends the path of each entry under rules, so that the index finds this transaction's."""
        self.guarded_paths: dict[str, None] = {}
        self.boundary: Boundary = connection
        """What ends the tool's transaction. In an atomic attempt, that may be a savepoint."""
        self.is_in_attempt = False
        """Whether an atomic attempt holds the connection, and makes its real commit."""
        self.store: Any = None
        """A `Store` on this connection, which is kept for what it has read of the tables."""
        self.store_made = 0.0
        self.was_rolled_back = self.has_looked = False
        self.is_journals_own = False
        """Whether the journal itself is using the connection."""
        self._is_mark_sure = True
        self._lock = threading.Lock()

    def query(self, sql: str) -> list[Any]:
        self._cursor.execute(sql)
        rows = self._cursor.fetchall() if self._cursor.description else []
        return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]

    def run_all(self, statements: Sequence[str]) -> list[list[Any]]:
        """Run them in one round trip where the driver can, and give the rows of each."""
        return [self.query(statement) for statement in statements]

    @abstractmethod
    def installation(self) -> str | None:
        """The id of the journal in this connection's database, if there is one."""

    @abstractmethod
    def mark(self, scope: Scope | None) -> None:
        """Attribute what follows in this transaction to `scope`."""

    @abstractmethod
    def read_before_commit(self, paths: Sequence[str], lock: str) -> list[Any]:
        """The entries at these paths. No other reader of that `lock` can commit until this does."""

    def _path_for(self, scope: Scope, settings: str = "") -> str:
        """The path to record under. It notes that the commit must be judged, if there are rules."""
        if scope.guards or self.is_in_attempt:
            self.mark_of_transaction = self.mark_of_transaction or f"@{os.urandom(8).hex()}/"
        path = scope.path + settings + self.mark_of_transaction
        if scope.guards:
            self.guarded[scope] = None
            self.guarded_paths[path] = None
        return path

    def follow_the_schema(self) -> None:  # noqa: B027
        """Get ready to record the journal's own statements, after any change to the tables."""

    def note_settings(self, sql: str, parameters: Any) -> None:  # noqa: B027
        """Hear of a statement that is about to change settings."""

    @abstractmethod
    def _check_commit(self, scope: Scope) -> None:
        """Raise if the transaction did something that was not recorded. It may also commit."""

    @abstractmethod
    def _is_idle_in_transaction(self) -> bool: ...

    def is_in_use(self) -> bool:
        """Whether statements outside any scope must be looked at too."""
        return bool(self.scope or self.wrote or self.guarded)

    def begin(self, scope: Scope | None) -> None:
        if scope is not self.scope:
            self.mark(scope)

    def before_statement(self, statement: Statement, scope: Scope | None) -> None:
        if self.was_rolled_back:
            if scope is None or scope in self.wrote:
                raise Refused(GIVEN_UP)
            self.end_transaction()  # a later attempt is using the same connection
        if scope and statement.unrecorded:
            raise not_recordable(statement.unrecorded)
        if statement.is_rollback:  # to a savepoint, which may be from before the last mark
            self._is_mark_sure = False
        elif scope is not self.scope or not self._is_mark_sure:
            self.mark(scope)
            self._is_mark_sure = True
        if scope and statement.may_write:
            self.wrote.add(scope)

    def before_commit(self, check_rules: Callable[[], None] | None) -> None:
        if not (self.scope or self.wrote or self.guarded):
            return self.end_transaction()
        try:
            if self.was_rolled_back:
                raise Refused(GIVEN_UP)
            for scope in self.wrote:
                self._refuse_second_run(scope)
            if check_rules:
                check_rules()
            self._check_commit(self.scope or next(iter(self.wrote or self.guarded)))
        except BaseException:
            # Otherwise the write would stay on the pooled connection, for the next commit to store.
            with suppress(Exception):
                self.boundary.rollback()
            raise
        finally:
            self.end_transaction()

    def _refuse_second_run(self, scope: Scope) -> None:
        """Dask runs a task again when it loses the worker, which may have committed already."""
        if not (shared := scope.first_run_under):
            return
        own = scope.path[: scope.path.index("/", len(shared))]
        if self.query(
            f"select 1 from {self.entries_table} where scope >= '{shared}' and scope < '{shared}~'"
            f" and substr(scope, 1, {len(own)}) <> '{own}' limit 1"
        ):
            raise Refused(f"{REFUSAL_MARK}this write: another worker has run the same attempt.")

    def end_transaction(self) -> None:
        with self._lock:
            self.scope = None
            self.was_rolled_back = False
            self.has_looked = False
            self.wrote = set()
            self._is_mark_sure = True
            self.guarded = {}
            self.guarded_paths = {}
            self.mark_of_transaction = ""

    def give_up(self, path: str) -> None:
        """From any thread: free the locks of a transaction that was left open under `path`."""
        with self._lock, suppress(Exception):  # some drivers allow no other thread
            is_ours = any(scope.path.startswith(path) for scope in list(self.wrote))
            if not is_ours or self.is_in_attempt or self.connection is not self.driver:
                return
            self.cancel_statement()
            if self._is_idle_in_transaction():
                self.was_rolled_back = True
                self.connection.rollback()

    @abstractmethod
    def cancel_statement(self) -> None:
        """From any thread: stop the statement that a sync driver is running, if it is."""
