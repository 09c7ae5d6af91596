"""Take a connection for an atomic attempt when it needs one, and give it back as soon as may be."""

import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

from ..capture.gates import Gate
from ..database import Database
from ..postgres.session import PostgresSession
from ..sqlite.session import SqliteSession
from .session import Session, call

_open: WeakSet["AttemptConnection"] = WeakSet()


class AttemptConnection:
    """A session, with the places that it holds among this process's attempts."""

    def __init__(self, database: Database, keep_waiting: Callable[[Gate], None]) -> None:
        """It waits for a place in the pool, for as long as `keep_waiting` does not raise."""
        self._database = database
        self._is_sole_writer = False
        self._writers = database.capture.writers
        self.closed = threading.Event()
        places = database.pool_places
        places.enter(partial(keep_waiting, places))
        try:
            self.session = database.patiently(lambda: call(database, self._connect))
        except BaseException:
            places.leave()
            raise
        _open.add(self)

    def _connect(self) -> Session:
        kind = SqliteSession if self._database.is_sqlite else PostgresSession
        return kind(self._database, self._database.connect())

    def become_sole_writer(self, keep_waiting: Callable[[Gate], None]) -> None:
        """Wait until no other attempt is the one that may write, as to a SQLite file."""
        if not self._is_sole_writer:
            self._writers.enter(partial(keep_waiting, self._writers))
            self._is_sole_writer = True

    def prepare_to_write(self, keep_waiting: Callable[[Gate], None]) -> None:
        if self._database.is_sqlite:
            self.become_sole_writer(keep_waiting)

    def let_others_write(self) -> None:
        """Let the next attempt write, if this one's transaction has ended."""
        if self._is_sole_writer and self.session.began_at is None:
            self._is_sole_writer = False
            self._writers.leave()

    def others(self) -> list[Session]:
        """The sessions of this process's other attempts on the same database."""
        installation = self._database.capture.installation
        return [
            other.session
            for other in _open.copy()
            if other is not self and other._database.capture.installation == installation
        ]

    def waits_for_another_attempt(self) -> bool:
        session = self.session
        if not isinstance(session, PostgresSession):
            return False
        others = {other.process for other in self.others() if isinstance(other, PostgresSession)}
        return bool(others and others & session.blockers())

    def close(self) -> None:
        _open.discard(self)
        self.closed.set()
        try:
            self.session.call(self.session.close)
        finally:
            self.session.began_at = None
            self.let_others_write()
            self._database.pool_places.leave()
