"""Listen to an engine, and pass the running scope to each of its connections."""

import os
import threading
from contextlib import suppress
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, StaticPool, event
from sqlalchemy.engine import Dialect, ExceptionContext

from ..verify.recording import writers
from .errors import as_refusal, not_recordable
from .recorders import PostgresRecorder, Recorder, SqliteRecorder
from .scopes import Scope
from .statements import read_statement
from .store import OWN_WORK

DIALECTS = ("sqlite", "postgresql")
_RECORDER = "copilot_tools_recorder"
_lock = threading.RLock()
# By dialect, which an engine shares with the copies that its `execution_options` makes.
_captures: WeakKeyDictionary[Dialect, "Capture"] = WeakKeyDictionary()
_engines: WeakSet[Engine] = WeakSet()
_recorders: WeakSet[Recorder] = WeakSet()


class Capture:
    """The listeners on one engine. They do nothing outside a scope."""

    def __init__(self, engine: Engine) -> None:
        self.installation: str | None = None
        """The id of the journal in the engine's database, once it is known."""
        self._dialect = engine.dialect.name
        event.listen(engine, "begin", self._on_begin)
        event.listen(engine, "begin_twophase", self._on_begin_twophase)
        event.listen(engine, "before_cursor_execute", self._on_statement, retval=True)
        event.listen(engine, "commit", self._on_commit)
        event.listen(engine, "rollback", self._on_rollback)
        event.listen(engine, "handle_error", self._on_error)
        event.listen(engine, "checkin", self._on_checkin)

    @classmethod
    def of(cls, engine: Engine) -> "Capture":
        """The engine's listeners, which are added the first time."""
        while hasattr(engine, "_proxied"):
            engine = engine._proxied
        with _lock:
            if engine.dialect not in _captures:
                _captures[engine.dialect] = cls(engine)
                _engines.add(engine)
            return _captures[engine.dialect]

    def recorder(self, connection: Connection) -> Recorder:
        recorder: Recorder | None = connection.info.get(_RECORDER)
        if recorder is None:
            pooled = connection.connection
            kind = SqliteRecorder if self._dialect == "sqlite" else PostgresRecorder
            recorder = kind(pooled.dbapi_connection, pooled.driver_connection)
            if isinstance(recorder, PostgresRecorder):
                recorder.default_schema = connection.dialect.default_schema_name
            connection.info[_RECORDER] = recorder
            with _lock:
                _recorders.add(recorder)
        return recorder

    def _scope(self, recorder: Recorder) -> Scope | None:
        running = writers.get()
        if running and self.installation not in running and not recorder.has_looked:
            self.installation, recorder.has_looked = recorder.installation(), True
        scope = cast(Scope | None, running.get(self.installation or ""))
        # A transaction that is handed to a plain thread stays in the scope that began it.
        return scope or (recorder.scope if recorder.scope and not recorder.scope.ended else None)

    def _on_begin(self, connection: Connection) -> None:
        """Marking now covers a tool that goes on with the driver's own cursor."""
        if writers.get() and OWN_WORK not in connection.get_execution_options():
            # An error here would leave SQLAlchemy unable to begin. The first statement repeats it.
            with suppress(Exception):
                recorder = self.recorder(connection)
                if (scope := self._scope(recorder)) is not recorder.scope:
                    recorder.mark(scope)

    def _on_begin_twophase(self, connection: Connection, xid: Any) -> None:
        if self.installation in writers.get():
            raise not_recordable("a two-phase commit")

    def _on_statement(
        self, connection: Connection, cursor: Any, sql: str, parameters: Any, *_: Any
    ) -> tuple[str, Any]:
        is_watched = writers.get() or _RECORDER in connection.info
        if is_watched and OWN_WORK not in connection.get_execution_options():
            self.before_statement(connection, sql)
        return sql, parameters

    def before_statement(self, connection: Connection, sql: str) -> None:
        recorder = self.recorder(connection)
        recorder.before_statement(read_statement(sql, self._dialect), self._scope(recorder))

    def _on_commit(self, connection: Connection) -> None:
        if recorder := _recorder_of(connection):
            recorder.before_commit()

    def _on_rollback(self, connection: Connection) -> None:
        if recorder := _recorder_of(connection):
            recorder.end_transaction()

    def _on_checkin(self, _: Any, record: Any) -> None:
        if recorder := record.info.get(_RECORDER):
            recorder.end_transaction()

    def _on_error(self, context: ExceptionContext) -> BaseException | None:
        is_from_driver = context.sqlalchemy_exception is not None
        return as_refusal(context.original_exception) if is_from_driver else None


def _recorder_of(connection: Connection) -> Recorder | None:
    is_gone = connection.invalidated or connection.closed
    return None if is_gone else connection.info.get(_RECORDER)


def give_up(path: str) -> None:
    """Roll back this process's transactions that wrote under `path` and were left open."""
    with _lock:
        recorders = list(_recorders)
    for recorder in recorders:
        recorder.give_up(path)


def _capture_if_in_scope(connection: Connection) -> None:
    if writers.get() and connection.dialect.name in DIALECTS:
        Capture.of(connection.engine)


def _capture_every_engine() -> None:
    """A worker in another process makes its own engine, and need not make a `Journal` for it."""
    with _lock:
        if not event.contains(Engine, "engine_connect", _capture_if_in_scope):
            event.listen(Engine, "engine_connect", _capture_if_in_scope)


def _after_fork() -> None:
    """A forked worker must not use the connections that the journal left in its parent's pool."""
    global _lock
    _lock = threading.RLock()
    _recorders.clear()
    for engine in list(_engines):
        if not isinstance(engine.pool, StaticPool):
            engine.dispose(close=False)


Scope.on_arrival = staticmethod(_capture_every_engine)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
