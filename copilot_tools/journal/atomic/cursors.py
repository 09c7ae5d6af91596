"""The cursor of a stand-in, whose statements run in the transaction of an atomic attempt."""

import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Self

from ..capture.statements import read_statement
from .clients import Request

_STREAMS = ("copy", "copy_expert", "copy_from", "copy_to", "callproc")
_CURSOR_OPTIONS = ("row_factory", "cursor_factory")


class AttemptCursor:
    """Reads each result whole, so that no statement is under way when another client has a turn."""

    arraysize = 1
    description: Any = None
    rowcount = -1
    lastrowid: Any = None

    def __init__(self, connection: Any, *args: Any, **options: Any) -> None:
        """`connection` is its `StandIn`."""
        self.connection = connection
        is_factory = args and not isinstance(args[0], str | None)  # and not a server cursor's name
        self._arguments = args if is_factory else ()
        self._options = {name: options[name] for name in _CURSOR_OPTIONS if name in options}
        self._rows = deque[Any]()
        self._driver_cursor: Any = None

    def _open(self, connection: Any) -> Any:
        cursor = self._driver_cursor = connection.cursor(*self._arguments, **self._options)
        if factory := vars(self).get("row_factory", self.connection.options.get("row_factory")):
            cursor.row_factory = factory
        return cursor

    def _read(self) -> None:
        cursor = self._driver_cursor
        self.description = cursor.description
        self._rows = deque(cursor.fetchall() if cursor.description else ())
        self.rowcount = cursor.rowcount
        self.lastrowid = getattr(cursor, "lastrowid", None)

    def _send(self, sql: Any, parameters: Any, run: Callable[[Any], None]) -> None:
        connection = self.connection
        if hasattr(sql, "as_string"):
            sql = self._on_driver(sql.as_string)
        text = sql.decode() if isinstance(sql, bytes) else sql
        request = Request(text, parameters, read_statement(text, connection.dialect.name), run)
        self.description = None
        self._rows.clear()
        client = connection.client
        connection.in_attempt(lambda attempt, scope: attempt.execute(client, scope, request))

    def _on_driver(self, work: Callable[[Any], Any]) -> Any:
        client = self.connection.client
        return self.connection.in_attempt(
            lambda attempt, scope: attempt.on_driver(client, scope, work)
        )

    def _run(self, method: str, sql: Any, *args: Any, **kwargs: Any) -> Self:
        def run(connection: Any) -> None:
            getattr(self._open(connection), method)(sql, *args, **kwargs)
            self._read()

        self._send(sql, args[0] if args and method == "execute" else (), run)
        return self

    def execute(self, sql: Any, *args: Any, **kwargs: Any) -> Self:
        return self._run("execute", sql, *args, **kwargs)

    def executemany(self, sql: Any, *args: Any, **kwargs: Any) -> Self:
        return self._run("executemany", sql, *args, **kwargs)

    def stream(self, sql: Any, params: Any = None, **_: Any) -> Iterator[Any]:
        return iter(self.execute(sql, params))

    def executescript(self, script: str) -> Self:
        """As sqlite3's, each statement commits by itself unless the script says BEGIN."""
        self.connection.commit()
        statement = ""
        for part in script.split(";"):
            statement += f"{part};"
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
                if not self.connection.client.has_begun:
                    self.connection.commit()
        return self.execute(statement) if statement.strip("; \n") else self

    def _stream(self, method: str, *args: Any, **kwargs: Any) -> Any:
        results = []

        def run(connection: Any) -> None:
            results.append(getattr(self._open(connection), method)(*args, **kwargs))

        self._send(args[0] if method in ("copy", "copy_expert") else "copy", (), run)
        return results[0]

    def nextset(self) -> Any:
        if has_more := self._driver_cursor.nextset():
            self._read()
        return has_more

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self, size or self.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._rows:
            raise StopIteration
        return self._rows.popleft()

    def close(self) -> None:
        self._driver_cursor = None

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this on an async driver's cursor once it has the rows."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name in _STREAMS:
            return partial(self._stream, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._driver_cursor or self._on_driver(self._open), name)
