"""Plain DB-API connections whose statements and commits go through the journal."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from sqlalchemy import Connection, Dialect, PoolProxiedConnection, StaticPool
from sqlalchemy.exc import DBAPIError

from ...verify.worlds.recording import writers
from ..atomic.cursors import AttemptCursor

_RUNS_SQL = ("execute", "executemany", "executescript", "copy", "copy_expert", "stream")


class _Recorded:
    """Stands in for the driver's connection. What it does not define is the driver's own."""

    _pooled: PoolProxiedConnection
    _capture: Any

    def _in_transaction(self) -> bool:
        raise NotImplementedError

    def _begin(self) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def rollback(self) -> None:
        raise NotImplementedError

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        return _Cursor(self, args, kwargs)

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """As psycopg's: a savepoint inside a transaction, and otherwise a whole one."""
        is_outermost = not self._in_transaction()
        self._begin()
        diverted = self._capture.diversion.cursor_for(self._pooled)
        driver: Any = diverted.connection if diverted else self._pooled.dbapi_connection
        with (
            self._ending() if is_outermost else nullcontext(),
            driver.transaction(*args, **kwargs) as inner,
        ):
            yield inner

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.rollback()
            raise
        self.commit()


class JournalConnection(_Recorded):
    """What `journal.connect()` gives."""

    _connection: Connection

    def __init__(self, connection: Connection, capture: Any) -> None:
        vars(self).update(_connection=connection, _capture=capture, _pooled=connection.connection)

    def _in_transaction(self) -> bool:
        return self._connection.in_transaction()

    def _begin(self) -> None:
        if not self._connection.in_transaction():
            self._connection.begin()

    def commit(self) -> None:
        try:
            self._connection.commit()
        except Exception as error:
            self._connection.rollback()
            if isinstance(error, DBAPIError) and error.orig:
                raise error.orig from None
            raise

    def rollback(self) -> None:
        self._connection.rollback()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            (self.rollback if kind else self.commit)()
        finally:
            if self._connection.dialect.driver == "psycopg":  # the others stay open, by custom
                self.close()

    def __getattr__(self, name: str) -> Any:
        if name in _RUNS_SQL:
            return getattr(self.cursor(), name)
        found = getattr(self._pooled.dbapi_connection, name)
        if callable(found) and not isinstance(found, type):
            self._keep_out_of_the_pool()
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        self._keep_out_of_the_pool()
        setattr(self._pooled.dbapi_connection, name, value)

    def _keep_out_of_the_pool(self) -> None:
        """A connection with a row factory, say, must not be given to the engine's next user."""
        if not isinstance(self._connection.engine.pool, StaticPool):
            self._connection.detach()


class RawConnection(_Recorded):
    """What `engine.raw_connection()` gives. Outside a scope, its cursors are the driver's own."""

    def __init__(self, pooled: PoolProxiedConnection, dialect: Dialect, capture: Any) -> None:
        self._pooled = pooled
        self._dialect = dialect
        self._capture = capture
        self._has_begun = False

    def _in_transaction(self) -> bool:
        return self._has_begun

    def _begin(self) -> None:
        if not self._has_begun:
            self._dialect.do_begin(self._pooled)
            self._has_begun = True

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return (super().cursor if writers.get() else self._pooled.cursor)(*args, **kwargs)

    def transaction(self, *args: Any, **kwargs: Any) -> Any:
        return (super().transaction if writers.get() else self._pooled.transaction)(*args, **kwargs)

    def commit(self) -> None:
        self._has_begun = False
        self._dialect.do_commit(self._pooled)

    def rollback(self) -> None:
        self._has_begun = False
        self._dialect.do_rollback(self._pooled)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._pooled.close()

    def __getattr__(self, name: str) -> Any:
        if name in _RUNS_SQL and writers.get():
            return getattr(self.cursor(), name)
        return getattr(self._pooled, name)


class _Cursor:
    """It may be kept from one attempt to the next, so each statement looks where it must go."""

    connection: _Recorded
    _cursor: Any

    def __init__(self, connection: _Recorded, args: Any, kwargs: Any) -> None:
        vars(self).update(connection=connection, _made_with=(args, kwargs), _set={}, _cursor=None)
        self._follow_the_scope()

    def _follow_the_scope(self) -> None:
        pooled = self.connection._pooled
        args, kwargs = self._made_with
        diverted = self.connection._capture.diversion.cursor_for(pooled, *args, **kwargs)
        if self._cursor is None or isinstance(self._cursor, AttemptCursor) != bool(diverted):
            vars(self)["_cursor"] = diverted or pooled.cursor(*args, **kwargs)
            factory = getattr(pooled.dbapi_connection, "row_factory", None) if diverted else None
            for name, value in (({"row_factory": factory} if factory else {}) | self._set).items():
                if name not in kwargs:
                    setattr(self._cursor, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name not in _RUNS_SQL:
            return found

        def run(sql: Any, *args: Any, **kwargs: Any) -> Any:
            connection = self.connection
            if name == "executescript":  # it commits first, and that must not go round us
                connection.commit()
            connection._begin()
            self._follow_the_scope()
            with self._recording(sql, args[0] if args else ()):
                result = getattr(self._cursor, name)(sql, *args, **kwargs)
            return self if result is self._cursor else result

        return run

    def _recording(self, sql: Any, parameters: Any) -> Any:
        if isinstance(self._cursor, AttemptCursor):
            return nullcontext()
        text = sql.as_string(self._cursor) if hasattr(sql, "as_string") else sql
        text = text.decode() if isinstance(text, bytes) else text
        return self.connection._capture.recording(self.connection._pooled, text, parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        self._set[name] = value
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._cursor

    def __next__(self) -> Any:
        return next(self._cursor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._cursor.close()
