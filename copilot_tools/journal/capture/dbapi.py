"""A plain DB-API connection whose statements and commits go through the journal."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from sqlalchemy import Connection, StaticPool
from sqlalchemy.exc import DBAPIError

from ..errors import raise_if_refusal
from .engine import Capture

_RUNS_SQL = ("execute", "executemany", "executescript", "copy", "copy_expert", "stream")


class JournalConnection:
    """Stands in for the driver's connection. What it does not define is the driver's own."""

    _connection: Connection
    _capture: Capture
    _driver: Any

    def __init__(self, connection: Connection, capture: Capture) -> None:
        driver = connection.connection.dbapi_connection
        vars(self).update(_connection=connection, _capture=capture, _driver=driver)

    def cursor(self, *args: Any, **kwargs: Any) -> "_Cursor":
        self._begin()
        return _Cursor(self, self._driver.cursor(*args, **kwargs))

    def _begin(self) -> None:
        if not self._connection.in_transaction():
            self._connection.begin()

    def _before(self, sql: Any) -> None:
        self._begin()
        text = sql.as_string(self._driver) if hasattr(sql, "as_string") else sql
        text = text.decode() if isinstance(text, bytes) else text
        self._capture.before_statement(self._connection.connection, text)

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

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """As psycopg's: a savepoint inside a transaction, and otherwise a whole one."""
        is_outermost = not self._connection.in_transaction()
        self._begin()
        with (
            self._ending() if is_outermost else nullcontext(),
            self._driver.transaction(*args, **kwargs) as inner,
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
        found = getattr(self._driver, name)
        if callable(found) and not isinstance(found, type):
            self._keep_out_of_the_pool()
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        self._keep_out_of_the_pool()
        setattr(self._driver, name, value)

    def _keep_out_of_the_pool(self) -> None:
        """A connection with a row factory, say, must not be given to the engine's next user."""
        if not isinstance(self._connection.engine.pool, StaticPool):
            self._connection.detach()


class _Cursor:
    connection: JournalConnection
    _cursor: Any

    def __init__(self, connection: JournalConnection, cursor: Any) -> None:
        vars(self).update(connection=connection, _cursor=cursor)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name not in _RUNS_SQL:
            return found

        def run(sql: Any, *args: Any, **kwargs: Any) -> Any:
            if name == "executescript":  # it commits first, and that must not go round us
                self.connection.commit()
            self.connection._before(sql)
            try:
                result = found(sql, *args, **kwargs)
            except Exception as error:
                raise_if_refusal(error)
                raise
            return self if result is self._cursor else result

        return run

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._cursor

    def __next__(self) -> Any:
        return next(self._cursor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._cursor.close()
