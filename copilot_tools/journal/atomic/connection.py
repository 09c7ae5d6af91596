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
        self._has_file = False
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

    @property
    def lacks_the_file(self) -> bool:
        return self._database.is_sqlite and not self._has_file

    def take_the_file(self, keep_waiting: Callable[[Gate], None]) -> None:
        """Wait until no other attempt is writing to a SQLite file."""
        if self.lacks_the_file:
            gate = self._database.capture.file
            gate.enter(partial(keep_waiting, gate))
            self._has_file = True

    def free_the_file(self) -> None:
        """Let the next attempt write, if this one's transaction has ended."""
        if self._has_file and self.session.began_at is None:
            self._has_file = False
            self._database.capture.file.leave()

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
            self.free_the_file()
            self._database.pool_places.leave()
