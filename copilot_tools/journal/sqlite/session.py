"""An atomic attempt's connection to SQLite. It holds the file's one lock from its first write."""

from collections.abc import Callable

from sqlalchemy import Connection

from ..atomic.clients import Client, Request
from ..atomic.session import Session
from ..capture.scopes import Scope
from ..database import Database, persistently
from ..store import Store
from .store import commit_mode, read_drawn_keys


class SqliteSession(Session):
    """Until a tool writes, its reads are in no transaction, and so keep no other writer waiting."""

    def __init__(self, database: Database, connection: Connection) -> None:
        super().__init__(database, connection)
        self._changes_before = 0
        self._last_keys: dict[str, int] = {}
        self._cache_spill: int | None = None

    def commits_each_statement(self, client: Client) -> bool:
        if client.isolation_level:
            return client.isolation_level == "AUTOCOMMIT"
        mode = commit_mode(self.recorder.driver)
        is_legacy = not isinstance(mode, bool)
        return mode is True or (is_legacy and self.recorder.connection.isolation_level is None)

    def must_take_turns(self, client: Client, request: Request) -> bool:
        return request.statement.may_write

    def prepare(self, request: Request, scope: Scope) -> None:
        if request.statement.may_write:
            if self.began_at is None and self.recorder.driver.in_transaction:
                self.recorder.connection.rollback()  # Python 3.12 may always have one open
            # First, so that the triggers are made outside the transaction and outlast it.
            self.recorder.before_statement(request.statement, scope)
            is_first = self.began_at is None
            self.begin_writing()
            if is_first and scope.is_plan:
                # They tell a key that `AUTOINCREMENT` goes on to draw from one that is chosen.
                self._last_keys = dict(read_drawn_keys(self.recorder.query))
            self.recorder.mark(scope)

    def store(self, scope: Scope) -> Store:
        store = super().store(scope)
        store.last_keys = self._last_keys
        return store

    def begin_writing(self) -> None:
        if self.began_at is not None:
            return
        query = self.recorder.query
        if self._cache_spill is None:
            # A large write that spills to the file would shut readers out until the commit.
            ((self._cache_spill,),) = query("pragma cache_spill")
            query("pragma cache_spill = off")
        self._begin_in_sqlalchemy()
        if self.recorder.driver.in_transaction:  # the engine began one, which holds no lock
            query("rollback")
        persistently(lambda: query("begin immediate"))
        self._note_begin()
        ((self._changes_before,),) = query("select total_changes()")

    def read_in_between(self, client: Client, request: Request) -> None:
        request.run(self.recorder.connection)

    def _commit_tool(self, keep: Callable[[], None]) -> None:
        if self.has_writes or self._has_changed_rows():
            keep()
        else:
            self.commit()

    def _has_changed_rows(self) -> bool:
        if self.began_at is None:
            return False
        return bool(self.recorder.query("select total_changes()")[0][0] != self._changes_before)

    def _after_release(self) -> None:
        """SQLite has no settings that end with a transaction."""

    def _commit(self) -> None:
        recorder = self.recorder
        if commit_mode(recorder.driver) is True and recorder.driver.in_transaction:
            persistently(lambda: recorder.query("commit"))
        # A reader can make it fail, and SQLAlchemy would take the transaction for ended.
        persistently(recorder.connection.commit)
        self.connection.commit()

    def roll_back(self) -> None:
        if commit_mode(self.recorder.driver) is True and self.recorder.driver.in_transaction:
            self.recorder.query("rollback")
        super().roll_back()

    def is_broken_by(self, error: BaseException) -> bool:
        return self.began_at is not None and not self.recorder.driver.in_transaction

    def close(self) -> None:
        try:
            self.roll_back()
            if self._cache_spill:
                self.recorder.query("pragma cache_spill = on")
        finally:
            super().close()
