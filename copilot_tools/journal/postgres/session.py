"""An atomic attempt's connection to PostgreSQL.

A savepoint is not a transaction, so this does by hand what a tool's commit would have done. It
checks deferred constraints, ends `SET LOCAL`, and does what `ON COMMIT` asks for.

The first write fixes the isolation level, and serializable attempts take turns. A `SET LOCAL`
inside a function outlasts the tool's commit.
"""

import re
from collections.abc import Callable
from uuid import uuid4

from sqlalchemy import Connection

from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.tables import JOURNAL
from ..atomic.clients import Client, Request
from ..atomic.session import Session, driver_error
from ..capture.scopes import Scope
from ..database import Database
from ..errors import not_atomic, raise_if_refusal
from . import settings
from .recorder import IN_FAILED_TRANSACTION, PostgresRecorder
from .schema import SETTING
from .store import reading, setting, text

_TOO_LATE_FOR_THE_LEVEL = "25001"
_IDLE_LIMIT = "idle_in_transaction_session_timeout"
# If this process hangs, the server ends its locks.
_ABOUT_THE_BACKEND = f"""select pg_backend_pid(),
  extract(epoch from (case current_setting('{_IDLE_LIMIT}')
    when '0' then set_config('{_IDLE_LIMIT}', '330s', true)
    else current_setting('{_IDLE_LIMIT}') end)::interval)::float8"""
_DEFERRED = """select distinct connamespace::regnamespace::text || '.' || quote_ident(conname)
  from pg_constraint where condeferred and not pg_is_other_temp_schema(connamespace)
    and connamespace <> pg_my_temp_schema() and has_schema_privilege(connamespace, 'usage')"""
_ON_COMMIT = re.compile(
    r'create\s+temp\w*\s+table\s+(?:if\s+not\s+exists\s+)?("[^"]+"|\w+)'
    r"[^;]*\bon\s+commit\s+(drop|delete)",
    re.I,
)


class PostgresSession(Session):
    recorder: PostgresRecorder

    def __init__(self, database: Database, connection: Connection) -> None:
        super().__init__(database, connection)
        self.process: int | None = None
        """The server's process for the real transaction. A pooling proxy may change it."""
        self._idle_limit = float("inf")
        self._deferred: list[str] | None = None
        self._emptied: list[str] = connection.info.setdefault(f"{JOURNAL}_emptied", [])
        """The connection's tables that are `ON COMMIT DELETE ROWS`."""
        self._settings_before: dict[str, str | None] = {}
        self._for_the_session = set[str]()
        """Those of them that the tool has set for its session."""
        self._temporary: list[str] = []

    def commits_each_statement(self, client: Client) -> bool:
        return client.isolation_level == "AUTOCOMMIT"

    def must_take_turns(self, client: Client, request: Request) -> bool:
        """The journal's own reads would make serializable attempts fail each other."""
        level = client.isolation_level or self.connection.default_isolation_level
        return str(level).upper() == "SERIALIZABLE"

    def longest_hold(self, limit: float) -> float:
        return min(limit, self._idle_limit)

    def begin_writing(self) -> None:
        if self.began_at is None:
            self._begin_in_sqlalchemy()
            self._note_begin()

    def begin_tool(self, client: Client) -> None:
        level = (client.isolation_level or "").replace("_", " ").upper()
        self.begin_writing()
        super().begin_tool(client)
        self._forget_tool()
        is_covered = self.has_writes and level == "READ COMMITTED"
        if level in ("READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE") and not is_covered:
            self._run_refusing_levels(
                lambda: self.recorder.query(f"set transaction isolation level {level}")
            )
        if client.is_read_only:
            self.recorder.query("set transaction read only")

    def prepare(self, request: Request, scope: Scope) -> None:
        recorder = self.recorder
        statement = request.statement
        if statement.changes_settings:
            changed = settings.changed_by(request.sql, request.parameters)
            # What is set together with a write cannot be set again, and so is left in force.
            self._remember([n for n, is_local in changed.items() if is_local or request.only_reads])
            self._for_the_session |= {name for name, is_local in changed.items() if not is_local}
        recorder.before_statement(statement, scope)
        # After a query it is too late for the tool to choose an isolation level.
        if not statement.verbs & {"set", "lock"}:
            self._learn_of_the_backend()
        if statement.changes_settings:
            recorder.note_settings(request.sql, request.parameters)
        if "create" in statement.verbs:
            for name, action in _ON_COMMIT.findall(request.sql):
                (self._temporary if action.lower() == "drop" else self._emptied).append(name)

    def run(self, request: Request, scope: Scope) -> None:
        self._run_refusing_levels(lambda: Session.run(self, request, scope))

    def _run_refusing_levels(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            if self.has_writes and sqlstate(error) == _TOO_LATE_FOR_THE_LEVEL:
                raise not_atomic("a change of the isolation level after its first write") from None
            raise

    def _learn_of_the_backend(self) -> None:
        if self.process is None:
            ((self.process, seconds),) = self.recorder.query(_ABOUT_THE_BACKEND)
            self._idle_limit = max(seconds - 30, seconds / 2)

    def _remember(self, names: list[str]) -> None:
        if names := [name for name in names if name not in self._settings_before]:
            (values,) = self.recorder.query(reading(names))
            self._settings_before |= zip(names, values, strict=True)

    def limit_wait_for_locks(self) -> None:
        if "lock_timeout" not in self._settings_before:
            self._remember(["lock_timeout"])
            self.recorder.query("set local lock_timeout = '1s'")

    def read_in_between(self, client: Client, request: Request) -> None:
        self.recorder.run_all([f"savepoint {JOURNAL}_read", "set transaction read only"])
        try:
            for each in (*client.all_settings, request):
                each.run(self.recorder.connection)
        finally:
            self.recorder.run_all([f"rollback to {JOURNAL}_read", f"release {JOURNAL}_read"])

    def _commit_tool(self, keep: Callable[[], None]) -> None:
        has_id = "select pg_current_xact_id_if_assigned() is not null"
        try:
            _, ((has_written,),) = self.recorder.run_all(["set constraints all immediate", has_id])
        except Exception as error:
            raise_if_refusal(error, self.recorder.scope.refusal if self.recorder.scope else "")
            if sqlstate(error) != IN_FAILED_TRANSACTION:
                raise
            return self.roll_back_tool()  # as the server does with such a commit
        if has_written or self.recorder.wrote:
            return keep()
        if self._for_the_session:
            self.recorder.run_all(self._settings_put_back())
        return self.commit()

    def _settings_put_back(self) -> list[str]:
        """The next client must not find this one's settings."""
        before = self._settings_before
        lasting = {name: before[name] for name in before if name in self._for_the_session}
        local = {name: before[name] for name in before if name not in lasting}
        statements = [setting(lasting, is_local=False)] if lasting else []
        return [*statements, setting(local | {SETTING: ""})]

    def _forget_tool(self) -> None:
        self._settings_before = {}
        self._for_the_session = set()
        self._temporary = []

    def _after_release(self) -> None:
        statements = self._settings_put_back()
        for name in self._temporary:  # the guard would take a drop for DDL; the real commit has one
            statements.append(f"alter table if exists pg_temp.{name} rename to t{uuid4().hex}")
        self._emptied[:] = dict.fromkeys(self._emptied)
        for name in self._emptied:
            if self.recorder.query(f"select to_regclass({text(f'pg_temp.{name}')})::text")[0][0]:
                statements.append(f"delete from pg_temp.{name}")
        self._forget_tool()
        self.recorder.run_all([*statements, *self._deferring()])
        self._learn_of_the_backend()

    def _before_savepoint(self) -> None:
        """Defer the constraints again. Finding them takes a scan, so it is put off until now."""
        if self._deferred is None and self.has_writes:
            self._deferred = [name for (name,) in self.recorder.query(_DEFERRED)]
            for statement in self._deferring():
                self.recorder.query(statement)

    def _deferring(self) -> list[str]:
        return [f"set constraints {', '.join(self._deferred)} deferred"] if self._deferred else []

    def roll_back_tool(self) -> None:
        self._forget_tool()
        super().roll_back_tool()

    def _commit(self) -> None:
        self.connection.commit()

    def _note_end(self) -> None:
        super()._note_end()
        self.process = None
        self._deferred = None

    def is_broken_by(self, error: BaseException) -> bool:
        if self.connection.invalidated:
            return True
        dialect = self.connection.dialect
        cause = driver_error(error)
        is_drivers = isinstance(cause, dialect.loaded_dbapi.Error)
        return is_drivers and dialect.is_disconnect(cause, self.recorder.connection, None)

    def cancel(self) -> None:
        if not self.connection.dialect.is_async:
            super().cancel()
        elif process := self.process:
            self.database.alone(lambda store: store.query(f"select pg_cancel_backend({process})"))

    def blockers(self) -> set[int]:
        """From any thread: the server's processes whose locks this one is waiting for."""
        query = f"select unnest(pg_blocking_pids({self.process or 0}))"
        return {process for (process,) in self.database.alone(lambda store: store.query(query))}
