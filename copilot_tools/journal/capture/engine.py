"""Pass the running scope to each connection of an engine."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, cast
from weakref import WeakSet

from sqlalchemy import Connection, Engine, PoolProxiedConnection, StaticPool, event

from ...verify.worlds.recording import waits_for_attempts, writers
from ..approval.commits import judged_commit
from ..atomic.cursors import AttemptCursor
from ..atomic.diversion import Diversion, real_connection, stand_in_of
from ..atomic.stand_ins import StandIn
from ..errors import GIVEN_UP, Refused, not_atomic, not_recordable, raise_if_refusal
from ..postgres.recorder import PostgresRecorder
from ..sqlite.recorder import SqliteRecorder
from .gates import Gate
from .recorder import Recorder
from .scopes import Scope
from .statements import read_statement

DIALECTS = ("sqlite", "postgresql")
_CAPTURE = "copilot_tools_capture"
_RECORDER = "copilot_tools_recorder"
_OWN_CURSOR = str(not_atomic("a write through a connection that the attempt cannot take in"))
_NO_INFO: Mapping[str, Any] = {}
_lock = threading.RLock()
_engines: WeakSet[Engine] = WeakSet()
_recorders: WeakSet[Recorder] = WeakSet()


class Capture:
    """Stands between one engine and its driver. It does nothing outside a scope.

    It wraps methods of the engine's dialect, through which every statement and commit goes.
    SQLAlchemy's connection events would do, but they slow every user of the engine by up to half.
    """

    def __init__(self, engine: Engine) -> None:
        dialect = self._dialect = engine.dialect
        self.installation: str | None = None
        """The id of the journal in the engine's database, once it is known."""
        self.database: Any = None
        """The `Database` of the first `Journal` that was made for the engine."""
        self.is_async = dialect.is_async
        self.writers = Gate(1)
        """The turns of writers that cannot work side by side, as in a SQLite file."""
        self.diversion = Diversion(self, engine)
        wrappers: dict[str, Callable[..., None]] = {
            **dict.fromkeys(["do_execute", "do_executemany"], self._execute),
            "do_execute_no_params": self._execute_without_parameters,
            "do_begin": self._begin,
            "do_begin_twophase": self._begin_two_phases,
            "do_commit": self._commit,
            "do_rollback": self._rollback,
        }
        for name, wrapper in wrappers.items():
            setattr(dialect, name, partial(wrapper, getattr(dialect, name)))

    @classmethod
    def of(cls, engine: Engine) -> "Capture":
        """The engine's capture, which it shares with the copies that `execution_options` makes."""
        with _lock:
            if _CAPTURE not in vars(engine.dialect):
                setattr(engine.dialect, _CAPTURE, cls(engine))
            _engines.add(engine)
            return cast(Capture, getattr(engine.dialect, _CAPTURE))

    def recorder(self, pooled: PoolProxiedConnection) -> Recorder:
        recorder: Recorder | None = pooled.info.get(_RECORDER)
        if recorder is None:
            connection = pooled.dbapi_connection
            driver = self._dialect.get_driver_connection(connection)  # type: ignore[arg-type]
            if self._dialect.name == "sqlite":
                recorder = SqliteRecorder(connection, driver)
            else:
                recorder = PostgresRecorder(connection, driver, self._dialect.default_schema_name)
            pooled.info[_RECORDER] = recorder
            with _lock:
                _recorders.add(recorder)
        return recorder

    def running_scope(self) -> Scope | None:
        scope = cast(Scope | None, writers.get().get(self.installation or ""))
        return scope and scope.in_running_node()

    def _scope(self, recorder: Recorder) -> Scope | None:
        running = writers.get()
        if running and self.installation not in running and not recorder.has_looked:
            self.installation = recorder.installation()
            recorder.has_looked = True
        if scope := self.running_scope():
            return scope.outside_its_transaction(_OWN_CURSOR) if scope.access else scope
        # A transaction that is handed to a plain thread stays in the scope that began it.
        return recorder.scope if recorder.scope and not recorder.scope.ended else None

    def _recorder_in_use(self, pooled: PoolProxiedConnection) -> Recorder | None:
        recorder: Recorder | None = (info := _info(pooled)).get(_RECORDER)
        if recorder is None:
            return self.recorder(pooled) if writers.get() and info is not _NO_INFO else None
        is_in_use = (writers.get() or recorder.is_in_use()) and not recorder.is_journals_own
        return recorder if is_in_use else None

    @contextmanager
    def recording(self, pooled: PoolProxiedConnection, sql: str, parameters: Any) -> Iterator[None]:
        """The block runs a statement on a connection that is no attempt's."""
        pooled = real_connection(pooled)
        with self._turn_at_the_file(pooled, sql):
            scope = None
            if recorder := self._recorder_in_use(pooled):
                statement = read_statement(sql, self._dialect.name)
                recorder.before_statement(statement, scope := self._scope(recorder))
                if statement.changes_settings:
                    recorder.note_settings(sql, parameters)
            try:
                yield
            except Exception as error:
                raise_if_refusal(error, scope.refusal if scope else "")
                raise

    def _turn_at_the_file(self, pooled: PoolProxiedConnection, sql: str) -> Any:
        """Once the first write has SQLite's lock, the next attempt waits for that."""
        if not waits_for_attempts.get() or self._dialect.name != "sqlite":
            return nullcontext()
        blocks_a_loop = asyncio._get_running_loop() and not self.is_async
        is_locking = read_statement(sql, "sqlite").may_write and not self.has_written(pooled)
        if not is_locking or blocks_a_loop or self.recorder(pooled).is_journals_own:
            return nullcontext()
        return self.writers.briefly(is_async=self.is_async)

    def has_written(self, pooled: PoolProxiedConnection) -> bool:
        return bool(self.recorder(pooled).driver.in_transaction)

    def _execute(
        self, run: Callable[..., None], cursor: Any, sql: str, parameters: Any, context: Any = None
    ) -> None:
        if context is None or isinstance(cursor, AttemptCursor):
            return run(cursor, sql, parameters, context)
        pooled = context.root_connection.connection
        is_watched = writers.get() or waits_for_attempts.get() or self._recorder_in_use(pooled)
        if not is_watched and not isinstance(pooled.dbapi_connection, StandIn):
            return run(cursor, sql, parameters, context)
        with self.recording(pooled, sql, parameters):
            return run(cursor, sql, parameters, context)

    def _execute_without_parameters(
        self, run: Callable[..., None], cursor: Any, sql: str, context: Any = None
    ) -> None:
        self._execute(lambda *_: run(cursor, sql, context), cursor, sql, None, context)

    def _begin(self, begin: Callable[..., None], pooled: PoolProxiedConnection) -> None:
        """Marking now covers a tool that goes on with the driver's own cursor."""
        if isinstance(pooled.dbapi_connection, StandIn):
            return
        begin(pooled)
        if recorder := self._recorder_in_use(pooled):
            recorder.begin(self._scope(recorder))

    def _begin_two_phases(self, begin: Callable[..., None], *args: Any) -> None:
        if writers.get():
            raise not_recordable("a two-phase commit")
        begin(*args)

    def _commit(self, commit: Callable[..., None], pooled: PoolProxiedConnection) -> None:
        if stand_in := stand_in_of(pooled):
            stand_in.commit()
            if stand_in is pooled.dbapi_connection:
                return None
        recorder = _info(pooled).get(_RECORDER)
        if recorder is None:
            return commit(pooled)
        if not recorder.is_in_use():
            recorder.end_transaction()
            return commit(pooled)
        has_written = recorder.wrote
        refusal = recorder.scope.refusal if recorder.scope else ""
        try:
            return judged_commit(recorder, self._dialect, partial(commit, pooled))
        except Exception as error:
            if has_written:  # SQLite keeps the transaction, for the pool's next user to commit
                with suppress(Exception):
                    pooled.rollback()
            if not isinstance(error, Refused) or str(error) == GIVEN_UP:
                raise_if_refusal(error, refusal)
            raise

    def _rollback(self, rollback: Callable[..., None], pooled: PoolProxiedConnection) -> None:
        if stand_in := stand_in_of(pooled):
            stand_in.rollback()
            if stand_in is pooled.dbapi_connection:
                return
        if recorder := _info(pooled).get(_RECORDER):
            recorder.end_transaction()
        rollback(pooled)


def _info(pooled: PoolProxiedConnection) -> Mapping[str, Any]:
    try:
        return pooled.info
    except (NotImplementedError, AttributeError):  # the first connection, while it is being set up
        return _NO_INFO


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
