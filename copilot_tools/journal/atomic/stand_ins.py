"""What a tool is given in place of a DB-API connection, while an atomic attempt is running.

Results are read whole, also with `stream_results`. A connection from before the attempt loses its
settings. A second engine joins the transaction if it has the same URL, and is otherwise refused
once the attempt has written. So is an async driver's own connection.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Self
from uuid import uuid4
from weakref import WeakSet

from sqlalchemy import Dialect, PoolProxiedConnection

from ..capture.gates import blocking
from ..capture.scopes import Scope
from ..errors import GIVEN_UP, Refused, not_atomic
from .clients import Caller, Client
from .cursors import AttemptCursor

_RUNS_SQL = ("execute", "executemany", "executescript")
_GO_ROUND_THE_ATTEMPT = ("_connection", "pipeline", "backup", "blobopen", "tpc_begin")


class StandIn:
    """Sends its statements to the attempt that is running when they are made.

    It holds no connection, so a tool never waits for the pool. If it is kept and used outside any
    attempt, as a long-lived `Session` may be, it takes one then.
    """

    def __init__(
        self,
        dialect: Dialect,
        client: Client,
        attempts_scope: Callable[[], Scope | None],
        connect: Callable[[], PoolProxiedConnection] | None = None,
    ) -> None:
        vars(self).update(dialect=dialect, client=client, options={}, own=None)
        vars(self).update(_attempts_scope=attempts_scope, _connect=connect, _used=WeakSet())

    dialect: Dialect
    client: Client
    options: dict[str, Any]
    """What the tool has set on it, such as a row factory."""
    own: PoolProxiedConnection | None
    _attempts_scope: Callable[[], Scope | None]
    _connect: Callable[[], PoolProxiedConnection] | None
    _used: WeakSet[Any]

    def scope(self) -> Scope | None:
        """The running attempt's. A transaction that is handed to a thread stays in its own."""
        if scope := self._attempts_scope():
            return scope
        began = self.client.scope
        is_live = began and (began.access.is_open or self.client.lost_writes)
        return began if is_live else None

    def own_connection(self) -> PoolProxiedConnection:
        if self.own is None:
            assert self._connect is not None
            own = self._connect()
            if level := self.client.isolation_level:
                own.detach()
                self.dialect.set_isolation_level(own.dbapi_connection, level)  # type: ignore[arg-type]
            vars(self)["own"] = own
            return own
        return self.own

    def in_attempt(self, work: Callable[[Any, Scope], Any]) -> Any:
        """Call `work` with the attempt's transaction, in a thread that may wait."""
        if (scope := self.scope()) is None:
            raise Refused(GIVEN_UP)
        transaction = scope.access.transaction
        self._used.add(transaction)
        self.client.caller = Caller.here(is_async=self.dialect.is_async)
        return blocking(partial(work, transaction, scope), is_async=self.dialect.is_async)

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if self.scope():
            return AttemptCursor(self, *args, **kwargs)
        return self.own_connection().cursor(*args, **kwargs)

    def commit(self) -> None:
        self._end("commit")
        if self.own:
            self.dialect.do_commit(self.own)

    def rollback(self) -> None:
        self._end("roll_back")
        if self.own:
            self.dialect.do_rollback(self.own)

    def _end(self, how: str) -> None:
        if scope := self.client.scope:
            end = getattr(scope.access.transaction, how)
            blocking(partial(end, self.client), is_async=self.dialect.is_async)

    def close(self) -> None:
        for transaction in list(self._used):
            transaction.forget(self.client)
        self._used.clear()
        if own := self.own:
            vars(self)["own"] = None
            own.close()

    terminate = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        (self.rollback if kind else self.commit)()

    def pool_info(self) -> dict[Any, Any]:
        """What the engine's `connect` listeners have noted about the attempt's connection."""
        return dict(self.in_attempt(lambda attempt, scope: attempt.pool_info(self.client, scope)))

    @contextmanager
    def transaction(self, *args: Any, force_rollback: bool = False) -> Iterator[None]:
        """psycopg's block. It is a savepoint, and commits if no transaction was open."""
        is_outermost = self.client.scope is None
        name = f"block_{uuid4().hex}"
        self.cursor().execute(f"savepoint {name}")
        try:
            yield
        except BaseException:
            self.cursor().execute(f"rollback to {name}")
            raise
        else:
            self.cursor().execute(f"{'rollback to' if force_rollback else 'release'} {name}")
        finally:
            if is_outermost:
                self.commit()

    def __getattr__(self, name: str) -> Any:
        if name in self.options:
            return self.options[name]
        if name in _RUNS_SQL:
            return getattr(self.cursor(), name)
        if name.startswith("__"):
            raise AttributeError(name)
        if not self.scope():
            return getattr(self.own_connection().dbapi_connection, name)
        if name in _GO_ROUND_THE_ATTEMPT:
            what = "the async driver's own connection" if name == "_connection" else f"{name}()"
            raise not_atomic(what)
        if name == "in_transaction":
            return self.client.has_written or self.client.has_begun
        find = attrgetter(name)
        return self.in_attempt(lambda attempt, scope: attempt.on_driver(self.client, scope, find))

    def __setattr__(self, name: str, value: Any) -> None:
        self.options[name] = value
        client = self.client
        if name in ("read_only", "readonly"):
            client.is_read_only = bool(value)
        elif name == "autocommit":
            client.isolation_level = "AUTOCOMMIT" if value is True else None
        elif name == "isolation_level" and self.dialect.name == "sqlite":
            client.isolation_level = "AUTOCOMMIT" if value is None else None
        elif name == "isolation_level":
            client.isolation_level = value and getattr(value, "name", str(value))
