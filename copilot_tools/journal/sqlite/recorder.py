"""Give a SQLite connection its triggers and its scope, and refuse what they cannot see."""

from collections.abc import Sequence
from typing import Any

from ...verify.worlds.tables import JOURNAL, is_excluded, quote
from ..capture.recorder import Recorder
from ..capture.scopes import Scope
from ..capture.statements import Statement
from ..errors import REFUSAL_MARK, Refused, not_recordable, unjudged
from ..store import ENTRY_COLUMNS
from . import store, triggers

# Making a trigger takes about as long as it delays this many statements.
_STATEMENTS_FOR_A_TRIGGER = 10


class SqliteRecorder(Recorder):
    """Keeps the connection's temporary triggers in step with the schema."""

    entries_table = store.ENTRIES

    def __init__(self, connection: Any, driver: Any) -> None:
        super().__init__(connection, driver)
        self._pragmas: list[str] = []
        self._versions: list[int] | None = None
        """The version of each schema when the triggers were made. Empty if they are stale."""
        self._are_uncommitted = False
        self._exclude = frozenset[str]()
        self._triggers = list[str]()
        self._names = set[str]()
        self._unrecorded = set[str]()
        self._statements = self._unscoped = 0
        self._path = ""
        connection.create_function(triggers.STATEMENT, 0, lambda: self._statements)
        connection.create_function(store.REAL, 1, store.convert_real)
        connection.create_function(triggers.PATH, 0, lambda: self.scope and self._path)
        connection.create_function(triggers.UNJUDGED, 0, self._would_commit_unjudged)
        connection.create_function(triggers.TOKEN, 0, lambda: self.scope and self.scope.fence)

    def installation(self) -> str | None:
        is_there = self.query(f"select 1 from sqlite_master where name = '{JOURNAL}'")
        return str(self.query(f"select id from {JOURNAL}")[0][0]) if is_there else None

    def is_in_use(self) -> bool:
        return self._versions is not None

    def begin(self, scope: Scope | None) -> None:
        if store.commit_mode(self.driver) is not False:
            super().begin(scope)
            return
        # This driver is always in a transaction. So look at the schema now, and then start anew.
        if self._versions is not None and not self._is_current():
            self.remove_triggers()
            self._versions = None
        super().begin(scope)
        self.connection.commit()
        self._are_uncommitted = False

    def mark(self, scope: Scope | None) -> None:
        if scope and (not self._versions or scope.exclude != self._exclude):
            self._make_triggers(scope.exclude)
        path = self._path_for(scope) if scope else ""
        self.scope = scope
        self._path = path

    def follow_the_schema(self) -> None:
        if self._versions is not None and not self._is_current():
            self.remove_triggers()

    def _would_commit_unjudged(self) -> bool:
        """In a trigger: whether rules apply, and the write would be stored without a `commit()`."""
        if not self.guarded or self.is_in_attempt:
            return False
        return not self.driver.in_transaction or store.commit_mode(self.driver) is True

    def _keep_transaction_open(self, statement: Statement) -> None:
        if statement.verbs & {"commit", "end"}:
            raise unjudged("COMMIT as a statement")
        # Python's driver begins no transaction for these, and a last RELEASE would commit.
        if statement.verbs & {"with", "savepoint"} and not self.driver.in_transaction:
            if self.connection.isolation_level is not None:
                self._cursor.execute(f"begin {self.connection.isolation_level}")
            elif "savepoint" in statement.verbs:
                raise unjudged("SAVEPOINT outside a transaction")

    def read_before_commit(self, paths: Sequence[str], lock: str) -> list[Any]:
        """A transaction that has written holds SQLite's one lock already."""
        self._cursor.execute(
            f"select {ENTRY_COLUMNS} from {self.entries_table}"
            f" where scope in ({','.join('?' * len(paths))}) order by id",
            paths,
        )
        return list(self._cursor.fetchall())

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
        if self.guarded and statement.may_write and not self.is_in_attempt:
            self._keep_transaction_open(statement)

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
            if triggers.installed(self.query) != self._triggers:
                return False
            self._versions = versions
        return True

    def remove_triggers(self) -> None:
        triggers.drop_triggers(self.query)
        # In a transaction, a rollback may bring them back.
        self._versions = [] if self.driver.in_transaction else None

    def _make_triggers(self, exclude: frozenset[str]) -> None:
        self.remove_triggers()
        schemas = store.schema_names(self.query)
        self._exclude = exclude
        self._pragmas = [f"pragma {quote(name)}.schema_version" for name in ("temp", *schemas)]
        versions = self._read_versions()
        tables, others = store.read_catalog(self.query)
        included = [t for t in tables if not is_excluded(t.label, t.schema, exclude)]
        triggers.create_triggers(self.query, included)
        self._unrecorded = {
            name.lower() for label, name, kind in others if kind == "table" and label not in exclude
        }
        listed = (f"select lower(name) from {quote(s)}.sqlite_master" for s in schemas)
        self._names = {name for query in listed for (name,) in self.query(query)}
        self._triggers = triggers.installed(self.query)
        self._versions = [self._read_versions()[0], *versions[1:]]
        self._are_uncommitted = self.driver.in_transaction

    def end_transaction(self) -> None:
        super().end_transaction()
        if self._are_uncommitted:  # a rollback takes the triggers with it
            self._versions = []
            self._are_uncommitted = False

    def _check_commit(self, scope: Scope) -> None:
        self._are_uncommitted = False
        if self.driver.in_transaction and not self._is_current():
            self._versions = []
            raise Refused(
                f"{REFUSAL_MARK}this commit, because the schema changed while the transaction was "
                "open, so a write may not have been recorded. Nothing was stored. Try again."
            )

    def cancel_statement(self) -> None:
        getattr(self.driver, "_conn", self.driver).interrupt()  # aiosqlite's own is a coroutine

    def _is_idle_in_transaction(self) -> bool:
        return bool(self.driver.in_transaction)
