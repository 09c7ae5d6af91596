"""The one transaction of an atomic attempt: its writes, from the first until they commit or go."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn, TypeVar

from sqlalchemy.exc import DBAPIError

from ..._text import some
from ...verify.spec import Spec
from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.recording import AttemptLost
from ..approval.rule_check import forget_all
from ..capture.gates import Gate
from ..capture.scopes import Scope
from ..database import Database
from ..errors import UndoConflict
from ..store import Store
from ..undo import undo_entries
from . import stale_reads
from .connection import AttemptConnection
from .held_rows import HeldRows, KeptAfterRollback
from .hold_limit import watch
from .losses import (
    ADVICE,
    LOCK_TIMEOUT,
    NOT_WRITTEN_AGAIN,
    causes,
    is_conflict,
    why_not_written_again,
    why_stale,
)
from .session import Session, driver_error

T = TypeVar("T")
_LOOK_UP_EVERY = 0.05


class Transaction:
    """It holds a connection only while it must. Use it inside `exclusive`."""

    def __init__(self, database: Database, scope: Scope, held: HeldRows) -> None:
        self.database = database
        self.scope = scope
        """The attempt's own, with its path and its rules."""
        self.held = held
        """What has been set aside, and must be written again before anything else."""
        self.comes_first: str | None = None
        """The path of a function that runs again, until it reaches the graph that wrote `held`."""
        self.spec_of_plan: Spec | None = None
        """Set if `held` is a plan that was agreed to, and so holds only for rows as they were."""
        self.loss: AttemptLost | None = None
        self.unkeepable: list[tuple[str, str]] = []
        """What it has done that has no row images, each with its path."""
        self.has_conflicted = False
        """Whether another transaction has made one of the tools' fail."""
        self.connection: AttemptConnection | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        """The event loop that the other attempts of its run need."""
        self.waited_at = 0.0
        """When it was last seen waiting for another attempt."""
        self.keep_waiting: Callable[[Gate], None] = self.note_waiting
        self.before_setting_aside: Callable[[], bool] = lambda: True
        self._lock = threading.Lock()
        self._user: int | None = None

    @property
    def session(self) -> Session | None:
        return self.connection.session if self.connection else None

    @property
    def has_writes(self) -> bool:
        return bool(self.held.entries or (self.session and self.session.has_writes))

    @property
    def shares_rules(self) -> bool:
        """Then it takes turns from its first write. A row locked before that could deadlock."""
        return any(guard.path != self.scope.path for guard in self.scope.guards)

    @property
    def is_in_use(self) -> bool:
        return self._user is not None

    @property
    def is_used_by_this_thread(self) -> bool:
        return self._user == threading.get_ident()

    @contextmanager
    def exclusive(self, *, cancels: bool = False) -> Iterator[None]:
        """Be the only user of the connection. If it `cancels`, a running statement is stopped."""
        while not self._lock.acquire(timeout=_LOOK_UP_EVERY if cancels else -1):
            if session := self.session:
                with suppress(Exception):
                    session.cancel()
        self._user = threading.get_ident()
        try:
            yield
        finally:
            self._user = None
            self._lock.release()

    def note_waiting(self, gate: Gate) -> None:
        self.waited_at = time.monotonic()
        self.require_intact()

    def require_intact(self) -> None:
        if self.loss:
            raise AttemptLost(str(self.loss), self.loss.retry)

    def lose(self, cause: str, *, is_conflict: bool = False) -> NoReturn:
        self.give_up(AttemptLost(cause, "free" if is_conflict else "counted"))

    def give_up(self, loss: AttemptLost) -> NoReturn:
        """Drop all of the attempt's writes, and raise the first cause of that."""
        loss = self.loss = self.loss or loss
        self.held = HeldRows()
        self.disconnect()
        raise loss from None

    def connect(self, database: Database | None = None, *, with_rows: bool = True) -> Session:
        """The session, by default with all that the attempt has written so far."""
        self.require_intact()
        for _, cause in self.held.lost:
            if self.spec_of_plan:
                self.lose(cause)
            self.give_up(AttemptLost(f"{NOT_WRITTEN_AGAIN}\n{cause}\n{ADVICE}"))
        if self.connection is None:
            self.connection = AttemptConnection(database or self.database, self.keep_waiting)
            watch(self, self.connection)
        if with_rows and self.held.entries:
            self._write_again(self.connection)
        return self.connection.session

    def _write_again(self, connection: AttemptConnection) -> None:
        session = connection.session
        if self.shares_rules or self.database.is_sqlite:
            connection.become_sole_writer(self.keep_waiting)
        write = partial(
            self.held.write_again,
            recorder=session.recorder,
            scope=self.scope,
            spec_of_plan=self.spec_of_plan,
        )
        try:
            self.call(lambda: session.write(write, self.scope))
        except (UndoConflict, DBAPIError) as error:
            is_sqlite = self.database.is_sqlite
            if self.spec_of_plan:
                self.lose(why_stale(error, is_sqlite=is_sqlite))
            self.give_up(why_not_written_again(error, is_sqlite=is_sqlite))
        session.targets |= set(self.held.targets)
        self.held = HeldRows()

    def call(self, work: Callable[[], T]) -> T:
        """Use the session. An error that takes earlier writes with it loses the attempt."""
        assert self.connection is not None
        connection = self.connection
        session = connection.session
        had_writes = self.has_writes
        try:
            return session.call(work)
        except Exception as error:
            cause = causes(error)
            is_timeout = sqlstate(driver_error(error)) == LOCK_TIMEOUT
            self.has_conflicted |= is_timeout and bool(connection.others())
            if is_conflict(error) and had_writes:
                self.lose(f"It gave way to another transaction: {cause}", is_conflict=True)
            if session.is_broken_by(error):
                if had_writes:
                    self.lose(f"The database rolled its transaction back: {cause}")
                self.disconnect()
            raise

    def disconnect(self) -> None:
        """Roll back whatever is open."""
        if connection := self.connection:
            self.connection = None
            if self.scope.guards and connection.session.has_writes:
                forget_all()  # before the next attempt is judged
            with suppress(Exception):
                connection.close()

    def read(self, work: Callable[[Store], T], database: Database) -> T:
        if not self._must_use_session():
            return database.alone(work)
        session = self.connect()
        return self.call(lambda: session.read(work, self.scope))

    def write(self, work: Callable[[Store], T], database: Database) -> T:
        if not self._must_use_session():
            return database.alone(work, write=True)
        session = self.connect()
        assert self.connection is not None
        self.connection.prepare_to_write(self.keep_waiting)
        try:
            return self.call(lambda: session.write(work, self.scope))
        finally:
            if self.connection:
                self.connection.let_others_write()

    def _must_use_session(self) -> bool:
        """Even one with no writes is used, since the pool may have no second connection."""
        return bool(self.session or self.held.entries)

    def commit(self, work: Callable[[Store], None]) -> None:
        """Commit the attempt's writes together with `work`, or raise `AttemptLost`."""
        self.require_intact()
        if not self.has_writes:
            self.disconnect()
            return self.database.alone(work, write=True)
        try:
            session = self.connect()
            self.call(lambda: session.in_savepoint(work, self.scope))
        except DBAPIError as error:
            self.lose(f"The database refused its commit: {causes(error)}")
        commit = stale_reads.Commit(self.scope.path)
        stale_reads.commits.append(commit)
        try:
            session.call(session.commit)
        except Exception as error:
            cause = causes(error)
            self.lose(f"The database refused its commit: {cause}", is_conflict=is_conflict(error))
        finally:
            commit.ended_at = time.monotonic()
        return self.disconnect()

    def roll_back(self) -> None:
        """Drop the attempt's writes. What the rules and people have said of them stays."""
        self.held = HeldRows()
        session = self.session
        if session and session.has_writes and self.scope.guards:
            with suppress(Exception):  # then those notes are lost too
                self.call(partial(self._roll_back_rows, session))
        self.disconnect()

    def set_aside(self) -> None:
        """Keep the images of the attempt's rows in `held`, and free its locks."""
        session = self.session
        if session and session.has_writes:
            try:
                self.held = self._rows_set_aside(session)
            except BaseException as error:  # they may have been rolled back by then
                self.lose(f"Its rows could not be set aside: {causes(error)}")
        self.held.lost += [
            [path.removeprefix(self.scope.path), why] for path, why in self.unkeepable
        ]
        self.unkeepable = []
        self.disconnect()

    def _rows_set_aside(self, session: Session) -> HeldRows:
        self.connect()  # so that the rows which were still held are among them
        read = partial(HeldRows.read, path=self.scope.path, targets=session.targets)
        held = self.read(read, self.database)
        excluded = self.read(self._writes_to_excluded, self.database)
        if excluded and not self.scope.is_plan:
            self._commit_only_excluded_writes(session)
            return held
        # Nothing of a plan may commit, so only its worker can make those writes again.
        held.lost += [["", cause] for cause in excluded]
        self.call(partial(self._roll_back_rows, session))
        return held

    def without_images(self, store: Store) -> list[str]:
        """What it has done that could not be set aside, in sentences."""
        return [*self._writes_to_excluded(store), *(cause for _, cause in self.unkeepable)]

    def _writes_to_excluded(self, store: Store) -> list[str]:
        targets = self.session.targets if self.session else set()
        tables = store.catalog.everything().values() if store.exclude else ()
        excluded = filter(store.catalog.excludes, tables)
        names = [table.label for table in excluded if table.name.lower() in targets]
        return [f"It writes to {some(names)}, which the journal excludes."] if names else []

    def _roll_back_rows(self, session: Session) -> None:
        kept = session.read(partial(KeptAfterRollback.read, path=self.scope.path), self.scope)
        if self.scope.guards:
            forget_all()
        session.roll_back()
        if any(kept):
            session.write(kept.write, self.scope)
            session.commit()

    def _commit_only_excluded_writes(self, session: Session) -> None:
        """They have no images, so a rollback would lose them."""

        def undo(store: Store) -> None:
            own = store.under(self.scope.path)
            undo_entries(store, session.recorder, own, fences=False)
            store.execute(f"delete from {store.entries_table} where {own}")

        try:
            self.write(undo, self.database)
            forget_all()
            self.call(session.commit)
        except (UndoConflict, DBAPIError) as error:
            cause = (
                "It had to wait, and its rows cannot be set aside from those in excluded tables."
            )
            self.give_up(AttemptLost(f"{cause}\n{causes(error)}\n{ADVICE}", "never"))
