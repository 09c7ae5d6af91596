"""Mark a PostgreSQL transaction with its scope, and refuse what the triggers did not see."""

import zlib
from collections.abc import Sequence
from typing import Any

from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.tables import JOURNAL
from ..capture.recorder import Recorder
from ..capture.scopes import Scope
from ..errors import not_recordable, raise_if_refusal
from ..store import ENTRY_COLUMNS
from . import store
from .schema import SETTING

_IN_FAILED_TRANSACTION = "25P02"
_COMMAND_OK = 1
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

    def installation(self) -> str | None:
        may_read = f"has_table_privilege(to_regclass('{JOURNAL}.about'), 'select')"
        ((is_there,),) = self.query(f"select {may_read}")
        return str(self.query(f"select id from {JOURNAL}.about")[0][0]) if is_there else None

    def mark(self, scope: Scope | None) -> None:
        if scope and getattr(self.connection, "autocommit", False):
            raise not_recordable("a connection in AUTOCOMMIT mode", "Use a transaction.")
        # Not `set_config`: after a query it is too late for the tool to choose an isolation level.
        value = f"{scope.token} {self._path_for(scope)}" if scope else ""
        statement = f"set local {SETTING} = '{value}'"
        if not self._begins_with(statement):
            self._cursor.execute(statement)
        self.scope = scope

    def _begins_with(self, statement: str) -> bool:
        """Where psycopg would now send a plain BEGIN, send both in one round trip."""
        driver = self.driver
        if not self._is_psycopg:
            return False
        modes = {driver.isolation_level, driver.read_only, driver.deferrable}
        if modes != {None} or driver.pgconn.transaction_status or driver.pgconn.pipeline_status:
            return False
        return bool(driver.pgconn.exec_(f"begin; {statement}".encode()).status == _COMMAND_OK)

    def read_before_commit(self, paths: Sequence[str], lock: str) -> list[Any]:
        statements = [
            "set constraints all immediate",  # a deferred trigger may write
            f"select pg_advisory_xact_lock({_LOCKS}, {zlib.crc32(lock.encode()) >> 1})::text",
            f"select {ENTRY_COLUMNS} from {self.entries_table}"
            f" where scope in ({', '.join(map(store.text, paths))}) order by written_at",
        ]
        try:
            if not self._is_psycopg:
                return [self.query(statement) for statement in statements][-1]
            self._cursor.execute(";".join(statements), prepare=False)
            while self._cursor.nextset():
                pass
            return list(self._cursor.fetchall())
        except Exception as error:
            raise_if_refusal(error)
            if sqlstate(error) != _IN_FAILED_TRANSACTION:
                raise
            return []

    def _check_commit(self, scope: Scope) -> None:
        text = store.text
        is_marked = bool(self.scope and self._is_mark_sure)
        excluded = f"array[{', '.join(map(text, sorted(scope.exclude)))}]::text[]"
        guard = f"select {JOURNAL}.guard({is_marked}, {text(self._default_schema)}, {excluded})"
        try:
            if self._is_psycopg:  # one round trip for both; the driver's commit then has no work
                self._cursor.execute(f"{guard}; commit", prepare=False)
            else:
                self._cursor.execute(guard)
        except Exception as error:
            raise_if_refusal(error)
            if sqlstate(error) != _IN_FAILED_TRANSACTION:  # whose commit is a rollback
                raise

    def _is_idle_in_transaction(self) -> bool:
        return bool(self.driver.info.transaction_status == _IDLE_IN_TRANSACTION)
