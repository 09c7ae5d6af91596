"""Tell the database which scope a connection's statements belong to, and guard its commits."""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from ..verify.worlds.tables import JOURNAL, quote
from . import postgres_store, sqlite_store, sqlite_triggers
from .errors import GIVEN_UP, REFUSAL_MARK, Refused, not_recordable
from .rows import is_excluded
from .scopes import Scope
from .statements import Statement

_IN_FAILED_TRANSACTION = "25P02"
_COMMAND_OK, _IDLE_IN_TRANSACTION = 1, 2
# Making a trigger takes about as long as it delays this many statements.
_STATEMENTS_FOR_A_TRIGGER = 10


class Recorder(ABC):
    """The journal's state for one driver connection."""

    entries_table: str
    plain_rows: Any = None
    """The driver's row factory for tuples."""

    def __init__(self, connection: Any, driver: Any) -> None:
        self.connection, self.driver = connection, driver
        self._cursor = connection.cursor()
        if hasattr(self._cursor, "row_factory"):  # the user's may give anything
            self._cursor.row_factory = self.plain_rows
        self.scope: Scope | None = None
        """The scope that the database has been told of, for the present transaction."""
        self.wrote: set[Scope] = set()
        self.was_rolled_back = self.has_looked = False
        self.is_journals_own = False
        """Whether the journal itself is using the connection."""
        self._is_mark_sure = True
        self._lock = threading.Lock()

    def query(self, sql: str) -> list[Any]:
        self._cursor.execute(sql)
        rows = self._cursor.fetchall() if self._cursor.description else []
        return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]

    @abstractmethod
    def installation(self) -> str | None:
        """The id of the journal in this connection's database, if there is one."""

    @abstractmethod
    def mark(self, scope: Scope | None) -> None:
        """Attribute what follows in this transaction to `scope`."""

    @abstractmethod
    def _check_commit(self, scope: Scope) -> None:
        """Raise if the transaction did something that was not recorded."""

    @abstractmethod
    def _is_idle_in_transaction(self) -> bool: ...

    def is_in_use(self) -> bool:
        """Whether statements outside any scope must be looked at too."""
        return bool(self.scope or self.wrote)

    def before_statement(self, statement: Statement, scope: Scope | None) -> None:
        if self.was_rolled_back:
            raise Refused(GIVEN_UP)
        if scope and statement.unrecorded:
            raise not_recordable(statement.unrecorded)
        if statement.is_rollback:  # to a savepoint, which may be from before the last mark
            self._is_mark_sure = False
        elif scope is not self.scope or not self._is_mark_sure:
            self.mark(scope)
            self._is_mark_sure = True
        if scope and statement.may_write:
            self.wrote.add(scope)

    def before_commit(self) -> None:
        if not (self.scope or self.wrote):
            return self.end_transaction()
        try:
            if self.was_rolled_back:
                raise Refused(GIVEN_UP)
            if scope := self.scope or next(iter(self.wrote), None):
                self._check_commit(scope)
            for scope in self.wrote:
                self._refuse_second_run(scope)
        except BaseException:
            # Otherwise the write would stay on the pooled connection, for the next commit to store.
            with suppress(Exception):
                self.connection.rollback()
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
            self.scope, self.was_rolled_back, self.has_looked = None, False, False
            self.wrote, self._is_mark_sure = set(), True

    def give_up(self, path: str) -> None:
        """From any thread: free the locks of a transaction that was left open under `path`."""
        with self._lock, suppress(Exception):  # some drivers allow no other thread
            is_ours = any(scope.path.startswith(path) for scope in list(self.wrote))
            if is_ours and self.connection is self.driver and self._is_idle_in_transaction():
                self.was_rolled_back = True
                self.connection.rollback()


class PostgresRecorder(Recorder):
    """Uses a setting that ends with the transaction, so a pooling proxy cannot misplace it."""

    entries_table = postgres_store.PostgresStore.entries_table
    plain_rows = staticmethod(lambda cursor: tuple)

    def __init__(self, connection: Any, driver: Any, default_schema: str | None) -> None:
        super().__init__(connection, driver)
        self._default_schema = default_schema

    def installation(self) -> str | None:
        may_read = f"has_table_privilege(to_regclass('{JOURNAL}.about'), 'select')"
        ((is_there,),) = self.query(f"select {may_read}")
        return str(self.query(f"select id from {JOURNAL}.about")[0][0]) if is_there else None

    def mark(self, scope: Scope | None) -> None:
        if scope and getattr(self.connection, "autocommit", False):
            raise not_recordable("a connection in AUTOCOMMIT mode", "Use a transaction.")
        # Not `set_config`: after a query it is too late for the tool to choose an isolation level.
        value = f"{scope.token} {scope.path}" if scope else ""
        statement = f"set local {postgres_store.SETTING} = '{value}'"
        if not self._begins_with(statement):
            self._cursor.execute(statement)
        self.scope = scope

    def _begins_with(self, statement: str) -> bool:
        """Where psycopg would now send a plain BEGIN, send both in one round trip."""
        driver = self.driver
        if driver is not self.connection or not hasattr(driver, "pgconn"):
            return False
        modes = {driver.isolation_level, driver.read_only, driver.deferrable}
        if modes != {None} or driver.pgconn.transaction_status or driver.pgconn.pipeline_status:
            return False
        return bool(driver.pgconn.exec_(f"begin; {statement}".encode()).status == _COMMAND_OK)

    def _check_commit(self, scope: Scope) -> None:
        try:
            found = self.query(f"select * from {JOURNAL}.unrecorded()")
        except Exception as error:
            code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
            if code == _IN_FAILED_TRANSACTION:  # its commit is a rollback
                return
            raise
        kinds = {kind for kind, _, _ in found}
        for kind, schema, name in found:
            label = name if schema == self._default_schema else f"{schema}.{name}"
            if kind == "unmarked" and self.scope and self._is_mark_sure:
                raise not_recordable(
                    "a transaction that the tool restarted, or whose settings it reset"
                )
            if kind == "write" and not is_excluded(label, schema, scope.exclude):
                advice = "Call journal.install() again after you add a table, or exclude it."
                raise not_recordable(f"a write to {label!r}, which has no trigger,", advice)
            if kind == "schema" or (kind == "object" and "temporary" not in kinds):
                raise not_recordable(f"DDL or TRUNCATE{f' on {label!r}' if name else ''}")

    def _is_idle_in_transaction(self) -> bool:
        return bool(self.driver.info.transaction_status == _IDLE_IN_TRANSACTION)


class SqliteRecorder(Recorder):
    """Keeps the connection's temporary triggers in step with the schema."""

    entries_table = sqlite_store.ENTRIES

    def __init__(self, connection: Any, driver: Any) -> None:
        super().__init__(connection, driver)
        self._pragmas: list[str] = []
        self._versions: list[int] | None = None
        """The version of each schema when the triggers were made. Empty if they are stale."""
        self._are_uncommitted = False
        self._exclude = frozenset[str]()
        self._triggers, self._names, self._unrecorded = list[str](), set[str](), set[str]()
        self._statements = self._unscoped = 0
        connection.create_function(sqlite_triggers.STATEMENT, 0, lambda: self._statements)
        connection.create_function(sqlite_store.REAL, 1, sqlite_store.convert_real)
        connection.create_function(sqlite_triggers.PATH, 0, lambda: self.scope and self.scope.path)
        connection.create_function(
            sqlite_triggers.TOKEN, 0, lambda: self.scope and self.scope.token
        )

    def installation(self) -> str | None:
        is_there = self.query(f"select 1 from sqlite_master where name = '{JOURNAL}'")
        return str(self.query(f"select id from {JOURNAL}")[0][0]) if is_there else None

    def is_in_use(self) -> bool:
        return self._versions is not None

    def mark(self, scope: Scope | None) -> None:
        if scope and (not self._versions or scope.exclude != self._exclude):
            self._make_triggers(scope.exclude)
        self.scope = scope

    def before_statement(self, statement: Statement, scope: Scope | None) -> None:
        self._statements += 1
        self._unscoped = 0 if scope else self._unscoped + 1
        if self._versions is not None and statement.may_write:
            # In a transaction a read would make its first write fail rather than wait for a lock.
            is_stale = not self.driver.in_transaction and not self._is_current()
            # Outside a scope they would hinder DDL, and they slow each write a little.
            is_idle = self._unscoped > _STATEMENTS_FOR_A_TRIGGER * len(self._triggers)
            is_idle = is_idle and not self.driver.in_transaction
            if is_stale or is_idle or (scope is None and statement.unrecorded):
                self.remove_triggers()
        if scope and not self._versions:
            self.mark(scope)
        if scope and not statement.unrecorded and (virtual := statement.targets & self._unrecorded):
            raise not_recordable(
                f"a direct write to the virtual or internal table {min(virtual)!r}"
            )
        if scope and statement.creates_if_missing not in (None, *self._names):
            raise not_recordable("CREATE")
        super().before_statement(statement, scope)

    def _read_versions(self) -> list[int]:
        versions = []
        for pragma in self._pragmas:
            self._cursor.execute(pragma)
            versions.append(self._cursor.fetchall()[0][0])
        return versions

    def _is_current(self) -> bool:
        versions = self._read_versions()
        if not self._versions or versions[1:] != self._versions[1:]:
            return False
        if versions != self._versions:  # a temporary table was made, or a rollback took them
            if sqlite_triggers.installed(self.query) != self._triggers:
                return False
            self._versions = versions
        return True

    def remove_triggers(self) -> None:
        sqlite_triggers.drop_triggers(self.query)
        # In a transaction, a rollback may bring them back.
        self._versions = [] if self.driver.in_transaction else None

    def _make_triggers(self, exclude: frozenset[str]) -> None:
        self.remove_triggers()
        schemas, self._exclude = sqlite_store.schemas(self.query), exclude
        self._pragmas = [f"pragma {quote(name)}.schema_version" for name in ("temp", *schemas)]
        versions = self._read_versions()
        tables, others = sqlite_store.read_catalog(self.query)
        included = [t for t in tables if not is_excluded(t.label, t.schema, exclude)]
        sqlite_triggers.create_triggers(self.query, included)
        self._unrecorded = {
            name.lower() for label, name, kind in others if kind == "table" and label not in exclude
        }
        listed = (f"select lower(name) from {quote(s)}.sqlite_master" for s in schemas)
        self._names = {name for query in listed for (name,) in self.query(query)}
        self._triggers = sqlite_triggers.installed(self.query)
        self._versions = [self._read_versions()[0], *versions[1:]]
        self._are_uncommitted = self.driver.in_transaction

    def end_transaction(self) -> None:
        super().end_transaction()
        if self._are_uncommitted:  # a rollback takes the triggers with it
            self._versions, self._are_uncommitted = [], False

    def _check_commit(self, scope: Scope) -> None:
        self._are_uncommitted = False
        if self.driver.in_transaction and not self._is_current():
            self._versions = []
            raise Refused(
                f"{REFUSAL_MARK}this commit, because the schema changed while the transaction was "
                "open, so a write may not have been recorded. Nothing was stored. Try again."
            )

    def _is_idle_in_transaction(self) -> bool:
        return bool(self.driver.in_transaction)
