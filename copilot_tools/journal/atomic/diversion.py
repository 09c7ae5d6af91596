"""Divert an engine's connections to the one transaction of the atomic attempt that is running."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, cast

from sqlalchemy import Connection, Engine, NullPool, Pool, PoolProxiedConnection

from ...verify.worlds.recording import writers
from ..capture.dbapi import RawConnection
from ..capture.scopes import Scope
from .clients import Client
from .cursors import AttemptCursor
from .stand_ins import StandIn

_STAND_IN = "copilot_tools_stand_in"
_CONNECTS = (Connection.__init__.__code__, Connection._revalidate_connection.__code__)


class Diversion:
    """Inside an attempt, the pool hands out stand-ins, and older connections make its cursors."""

    def __init__(self, capture: Any, engine: Engine) -> None:
        self._capture = capture
        dialect: Any = engine.dialect
        self._dialect = dialect
        self._divert_pool(engine.pool)
        dialect.execution_ctx_cls = self._with_attempts_cursors(dialect.execution_ctx_cls)
        for name in ("set_isolation_level", "set_readonly", "set_deferrable"):
            if hasattr(dialect, name):
                setattr(dialect, name, partial(_set_characteristic, name, getattr(dialect, name)))
        dialect.is_disconnect = partial(_is_disconnect, dialect.is_disconnect)

    def _attempts_scope(self) -> Scope | None:
        scope: Scope | None = self._capture.running_scope() if writers.get() else None
        return scope if scope and scope.access and self._capture.database else None

    def _stand_in(self, connect: Callable[[], PoolProxiedConnection] | None = None) -> StandIn:
        return StandIn(self._dialect, Client(self._capture), self._attempts_scope, connect)

    def _divert_pool(self, pool: Pool) -> Pool:
        connect = pool.connect
        recreate = pool.recreate
        stand_ins = NullPool(lambda: self._stand_in(connect), dialect=self._dialect)

        def check_out() -> PoolProxiedConnection:
            pooled: Any = stand_ins.connect()
            if listeners := pool.dispatch.checkout:  # they may choose a tenant's schema
                info = pooled.dbapi_connection.pool_info()
                pooled.info.update({k: info[k] for k in info if "copilot_tools" not in str(k)})
                listeners(pooled.dbapi_connection, pooled._connection_record, pooled)
            return cast(PoolProxiedConnection, pooled)

        def connect_here() -> Any:
            pooled = check_out() if self._attempts_scope() else connect()
            if self._dialect.is_async or _is_for_a_connection(sys._getframe(1)):
                return pooled
            return RawConnection(pooled, self._dialect, self._capture)

        vars(pool).update(connect=connect_here, recreate=lambda: self._divert_pool(recreate()))
        return pool

    def cursor_for(
        self, pooled: PoolProxiedConnection, *args: Any, **kwargs: Any
    ) -> AttemptCursor | None:
        """A cursor of the running attempt's, if there is one."""
        stand_in = stand_in_of(pooled)
        if stand_in is None and self._attempts_scope():
            stand_in = pooled.info[_STAND_IN] = self._stand_in()
        if stand_in is None or not stand_in.scope():
            return None
        if not isinstance(pooled.dbapi_connection, StandIn):
            stand_in.client.isolation_level = self._autocommit_of(pooled.dbapi_connection)
            stand_in.client.is_read_only = False
        return AttemptCursor(stand_in, *args, **kwargs)

    def _autocommit_of(self, connection: Any) -> str | None:
        is_sqlites = self._dialect.name == "sqlite" and connection.isolation_level is None
        return "AUTOCOMMIT" if is_sqlites or getattr(connection, "autocommit", 0) is True else None

    def _with_attempts_cursors(self, base: Any) -> Any:
        def cursor(make: Callable[[Any], Any], context: Any) -> Any:
            if (diverted := self.cursor_for(context._dbapi_connection)) is None:
                return make(context)
            client = diverted.connection.client
            options = context.root_connection.get_execution_options()
            client.isolation_level = options.get("isolation_level", client.isolation_level)
            client.is_read_only = options.get("postgresql_readonly", client.is_read_only)
            return diverted

        class ExecutionContext(base):  # type: ignore[misc]
            def create_default_cursor(self) -> Any:
                return cursor(base.create_default_cursor, self)

            def create_server_side_cursor(self) -> Any:
                return cursor(base.create_server_side_cursor, self)

        return ExecutionContext


def stand_in_of(pooled: Any) -> StandIn | None:
    """The stand-in that a pooled connection is, or that an older one has been given."""
    if isinstance(connection := getattr(pooled, "dbapi_connection", None), StandIn):
        return connection
    try:
        return pooled.info.get(_STAND_IN)  # type: ignore[no-any-return]
    except (NotImplementedError, AttributeError):  # the first connection, while it is being set up
        return None


def real_connection(pooled: PoolProxiedConnection) -> PoolProxiedConnection:
    connection = pooled.dbapi_connection
    return connection.own_connection() if isinstance(connection, StandIn) else pooled


def _is_for_a_connection(frame: FrameType | None) -> bool:
    """SQLAlchemy calls `raw_connection` for each `Connection`. Tracers may add frames between."""
    for _ in range(6):
        if frame is None or frame.f_code in _CONNECTS:
            return frame is not None
        frame = frame.f_back
    return False


def _set_characteristic(name: str, original: Any, connection: Any, value: Any) -> None:
    if not isinstance(connection, StandIn):
        original(connection, value)
    elif name == "set_isolation_level":
        connection.client.isolation_level = value


def _is_disconnect(original: Any, error: Any, connection: Any, cursor: Any) -> bool:
    """The attempt looks after its own connection."""
    if isinstance(cursor, AttemptCursor):
        return False
    is_stand_in = isinstance(getattr(connection, "dbapi_connection", None), StandIn)
    return bool(original(error, None if is_stand_in else connection, cursor))
