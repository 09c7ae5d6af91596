"""Mark a PostgreSQL transaction with its scope, and refuse what the triggers did not see."""

import zlib
from collections.abc import Sequence
from typing import Any

from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.tables import JOURNAL
from ..capture.recorder import Recorder
from ..capture.scopes import Scope
from ..capture.statements import Statement
from ..errors import not_recordable, raise_if_refusal
from ..store import ENTRY_COLUMNS
from . import settings, store
from .schema import SETTING

IN_FAILED_TRANSACTION = "25P02"
_RUN_DEFERRED_TRIGGERS = "set constraints all immediate"
"""They may write, so they must run before a transaction is judged."""
_COMMAND_OK = 1
_ACTIVE = 1
_IDLE_IN_TRANSACTION = 2
_LOCKS = zlib.crc32(JOURNAL.encode()) >> 1
"""The first key of our advisory locks."""


class PostgresRecorder(Recorder):
    """Uses a setting that ends with the transaction, so a pooling proxy cannot misplace it."""

    entries_table = store.PostgresStore.entries_table
    plain_rows = staticmethod(lambda cursor: tuple)

    def __init__(self, connection: Any, driver: Any, default_schema: str | None) -> None:
        super().__init__(connection, driver)
        self._default_schema = default_schema
        self._is_psycopg = driver is connection and hasattr(driver, "pgconn")
        self._changed_settings: dict[str, bool] = {}
        """The names that tools have set, each with whether that ends with the transaction."""
        self._settings: str | None = ""
        """Their values as a part of a path, or `None` if they must be read again."""

    def installation(self) -> str | None:
        may_read = f"has_table_privilege(to_regclass('{JOURNAL}.about'), 'select')"
        ((is_there,),) = self.query(f"select {may_read}")
        return str(self.query(f"select id from {JOURNAL}.about")[0][0]) if is_there else None

    def mark(self, scope: Scope | None) -> None:
        if scope and getattr(self.connection, "autocommit", False):
            raise not_recordable("a connection in AUTOCOMMIT mode", "Use a transaction.")
        # Not `set_config`: after a query it is too late for the tool to choose an isolation level.
        value = f"{scope.fence} {self._path_for(scope, self._settings or '')}" if scope else ""
        statement = f"set local {SETTING} = '{value}'"
        if not self._begins_with(statement):
            self._cursor.execute(statement)
        self.scope = scope

    def note_settings(self, sql: str, parameters: Any) -> None:
        for name, is_local in settings.changed_by(sql, parameters).items():
            if settings.matters_to_triggers(name):
                self._changed_settings[name] = is_local and self._changed_settings.get(name, True)
                self._settings = None

    def before_statement(self, statement: Statement, scope: Scope | None) -> None:
        if statement.is_rollback and self._changed_settings:
            self._settings = None
        elif scope and self._settings is None and "set" not in statement.verbs:
            names = list(self._changed_settings)
            (values,) = self.query(store.reading(names))
            self._settings = settings.as_segment(dict(zip(names, values, strict=True)))
            self._is_mark_sure = False
        super().before_statement(statement, scope)

    def end_transaction(self) -> None:
        super().end_transaction()
        lasting = (name for name, is_local in self._changed_settings.items() if not is_local)
        self._changed_settings = dict.fromkeys(lasting, False)
        self._settings = None if self._changed_settings else ""

    def run_all(self, statements: Sequence[str]) -> list[list[Any]]:
        if not self._is_psycopg:
            return super().run_all(statements)
        cursor = self._cursor
        cursor.execute(";".join(statements), prepare=None if len(statements) == 1 else False)
        results: list[list[Any]] = []
        while not results or cursor.nextset():
            results.append(cursor.fetchall() if cursor.pgresult.nfields else [])
        return results

    def _begins_with(self, statement: str) -> bool:
        """Where psycopg would now send a plain BEGIN, send both in one round trip."""
        driver = self.driver
        if not self._is_psycopg:
            return False
        has_modes = {driver.read_only, driver.deferrable} != {None}
        if has_modes or driver.pgconn.transaction_status or driver.pgconn.pipeline_status:
            return False
        level = driver.isolation_level
        begin = f"begin isolation level {level.name.replace('_', ' ')}" if level else "begin"
        return bool(driver.pgconn.exec_(f"{begin}; {statement}".encode()).status == _COMMAND_OK)

    def read_before_commit(self, paths: Sequence[str], lock: str) -> list[Any]:
        statements = [
            _RUN_DEFERRED_TRIGGERS,
            f"select pg_advisory_xact_lock({_LOCKS}, {zlib.crc32(lock.encode()) >> 1})::text",
            f"select {ENTRY_COLUMNS} from {self.entries_table}"
            f" where scope in ({', '.join(map(store.text, paths))}) order by written_at",
        ]
        try:
            return self.run_all(statements)[-1]
        except Exception as error:
            raise_if_refusal(error)
            if sqlstate(error) != IN_FAILED_TRANSACTION:
                raise
            return []

    def _check_commit(self, scope: Scope) -> None:
        text = store.text
        is_marked = bool(self.scope and self._is_mark_sure)
        excluded = f"array[{', '.join(map(text, sorted(scope.exclude)))}]::text[]"
        guard = f"select {JOURNAL}.guard({is_marked}, {text(self._default_schema)}, {excluded})"
        statements = [guard]
        if not self.is_in_attempt:  # an attempt has done the first, and commits later
            statements.insert(0, _RUN_DEFERRED_TRIGGERS)
            if self._is_psycopg:  # in the same round trip; the driver's commit then has no work
                statements.append("commit")
        try:
            self.run_all(statements)
        except Exception as error:
            raise_if_refusal(error)
            if sqlstate(error) != IN_FAILED_TRANSACTION:  # whose commit is a rollback
                raise

    def cancel_statement(self) -> None:
        if self.connection is self.driver and self.driver.info.transaction_status == _ACTIVE:
            self.driver.cancel()

    def _is_idle_in_transaction(self) -> bool:
        return bool(self.driver.info.transaction_status == _IDLE_IN_TRANSACTION)
