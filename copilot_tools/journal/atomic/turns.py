"""Let the connections of an attempt's tools take turns on its one transaction."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.recording import AttemptLost
from ..capture.gates import Gate
from ..capture.scopes import Scope
from ..capture.threads import in_background
from ..database import Database
from ..errors import GIVEN_UP, REFUSAL_MARK, Refused, not_atomic
from ..postgres.session import PostgresSession
from ..store import Store
from .clients import Caller, Client, Request
from .losses import ADVICE, BLOCKED_LOOP, LOCK_TIMEOUT, NOT_WRITTEN_AGAIN, causes, is_conflict
from .session import Session
from .stale_reads import Reads, StaleRead
from .transaction import Transaction

T = TypeVar("T")
IDLE = 1.0
"""After so many seconds without a statement, a client's open transaction lets others pass."""
LONGEST_IDLE = 30.0
"""For how long a write waits for a client that has written, and does nothing more."""
_LOOK_UP_EVERY = 0.05
_NOTIFIED = "It had sent a NOTIFY, which cannot be kept."
_LEFT_OPEN = "A tool had left its transaction open, and that cannot be kept."
_ROLLED_BACK = f"{REFUSAL_MARK}to go on with a transaction that was rolled back. Roll it back too."


@dataclass(eq=False)
class Access:
    """The right of some code, such as the worker or a check, to use an attempt's transaction."""

    transaction: "Turns"
    is_open: bool = True

    def __reduce__(self) -> Any:
        raise not_atomic("sending its work to another process")


class Turns:
    """A client has the turn from its first statement until it commits or rolls back."""

    def __init__(self, transaction: Transaction, reads: Reads) -> None:
        self._transaction = transaction
        self._holder: Client | None = None
        self._holders_session: Session | None = None
        self._clients: set[Client] = set()
        """Those that are open. They keep the connection, and so their session's settings."""
        self.reads = reads
        self.conflicts: dict[str, str] = {}
        """For each table whose last write gave way to another transaction, what happened."""
        self._turn_ended = threading.Condition()
        self._process = os.getpid()
        transaction.before_setting_aside = self._pass_over_holder

    def execute(self, client: Client, scope: Scope, request: Request) -> None:
        if client.scope and client.scope.access is not scope.access:  # from an earlier attempt
            client.end_transaction()
        if control := request.statement.control:
            return self._control(client, scope, request, control)
        with self._turn(client, scope, only_reads=request.only_reads) as is_in_between:
            transaction = self._transaction
            session = self._session_for(client, scope)
            self._clients.add(client)
            client.scope = scope
            if is_in_between:
                transaction.call(partial(session.read_in_between, client, request))
            else:
                self._run(session, client, scope, request)
            if request.statement.changes_settings and request.only_reads:
                client.settings.append(request)
            commits = session.commits_each_statement(client) and not client.has_begun
        return self.commit(client) if commits else None

    def _control(self, client: Client, scope: Scope, request: Request, control: str) -> None:
        """SQLite's BEGIN, COMMIT and ROLLBACK are about the tool's own transaction."""
        if control == "commit":
            return self.commit(client)
        if control == "rollback":
            return self.roll_back(client)
        client.scope = scope
        client.has_begun = True
        if control == "lock":
            statement = request.statement._replace(control=None)
            self.execute(client, scope, request._replace(statement=statement, run=lambda _: None))
        return None

    def _run(self, session: Session, client: Client, scope: Scope, request: Request) -> None:
        transaction = self._transaction
        assert transaction.connection is not None
        is_counted = transaction.shares_rules and not request.only_reads
        if is_counted or session.must_take_turns(client, request):
            transaction.connection.become_sole_writer(transaction.keep_waiting)
        if self._holder is not client:
            self._begin(session, client, scope)
        client.has_written |= not request.only_reads
        client.targets |= request.statement.targets
        self.reads.note(request.statement)
        blocks_others = self._blocks_the_loop(client.caller) and transaction.connection.others()
        if blocks_others and isinstance(session, PostgresSession) and not request.only_reads:
            transaction.call(session.limit_wait_for_locks)
        try:
            transaction.call(partial(session.run, request, scope))
            if request.statement.notifies:
                transaction.unkeepable.append((scope.path, _NOTIFIED))
        except Exception as error:
            if is_conflict(error):
                self._note_conflict(client, error)
            if blocks_others and sqlstate(error) == LOCK_TIMEOUT:
                transaction.lose(BLOCKED_LOOP, is_conflict=True)
            raise

    def _begin(self, session: Session, client: Client, scope: Scope) -> None:
        self._holder = client
        self._holders_session = session
        try:
            self._transaction.call(partial(session.begin_tool, client))
            for earlier in client.all_settings:
                self._transaction.call(partial(session.run, earlier, scope))
        except BaseException:
            self._end_turn(commits=False)
            raise

    def commit(self, client: Client) -> None:
        with self._using(client.scope, client.caller, is_ending=True):
            try:
                if client.has_written:
                    self._transaction.require_intact()
                if client.lost_writes:
                    raise Refused(self._why_lost(client))
                if self._holder is client:
                    self._commit_turn(client)
                client.keep_session_settings()
            finally:
                client.end_transaction()

    def _commit_turn(self, client: Client) -> None:
        try:
            self._end_turn(commits=True)
        except Exception as error:
            if isinstance(error, StaleRead) or is_conflict(error):
                self._note_conflict(client, error)
            raise
        for table in client.targets:
            self.conflicts.pop(table, None)

    def _note_conflict(self, client: Client, error: Exception) -> None:
        self._transaction.has_conflicted = True
        self.conflicts |= dict.fromkeys(client.targets, f"A write was not stored: {causes(error)}")

    def roll_back(self, client: Client) -> None:
        if self._holder is not client:
            client.end_transaction()
        elif self._transaction.is_used_by_this_thread:  # the garbage collector is closing it
            in_background(partial(self.roll_back, client))
        else:
            with self._using(None, None, is_ending=True):
                if self._holder is client:
                    self._end_turn(commits=False)
                client.end_transaction()

    def forget(self, client: Client) -> None:
        """Hear that a client was closed. It must not wait, as it may be called from anywhere."""
        self._clients.discard(client)
        transaction = self._transaction

        def forget() -> None:
            with self._using(None, None, is_ending=True):
                if self._holder is client:
                    self._end_turn(commits=False)

        if self._holder is client or (transaction.session and not transaction.has_writes):
            is_quick = not transaction.is_in_use and not client.capture.is_async
            if is_quick:
                forget()
            else:
                in_background(forget)

    def on_driver(self, client: Client, scope: Scope, work: Callable[[Any], T]) -> T:
        """Ask the real DB-API connection something that is no statement."""
        with self._using(scope, client.caller):
            session = self._session_for(client, scope)
            self._clients.add(client)
            return session.call(lambda: work(session.recorder.connection))

    def pool_info(self, client: Client, scope: Scope) -> dict[Any, Any]:
        with self._using(scope, client.caller):
            self._clients.add(client)
            return self._session_for(client, scope).connection.info

    def for_the_journal(
        self, scope: Scope, database: Database, work: Callable[[Store], T], *, write: bool
    ) -> T:
        """Do work of the journal's own for code inside the attempt, such as `journal.changes`."""
        client = Client(database.capture, caller=Caller.here(is_async=False))
        transaction = self._transaction
        with self._turn(client, scope, only_reads=not write):
            if transaction.held.entries:
                self._session_for(client, replace(scope, path=""))
            return (transaction.write if write else transaction.read)(work, database)

    def shut_out(self, access: Access) -> None:
        """End an access. A statement that is running is stopped, and nothing late can commit."""
        access.is_open = False
        with self._transaction.exclusive(cancels=True):
            self._clients.clear()
            if holder := self._holder:
                holder.lost_writes = holder.has_written
                if holder.targets and holder.scope:
                    self._transaction.unkeepable.append((holder.scope.path, _LEFT_OPEN))
                self._end_turn(commits=False)
            self._tidy()

    def note_end_of_work(self) -> None:
        """A transaction that a finished worker has left open would never have committed."""
        transaction = self._transaction
        transaction.unkeepable = [each for each in transaction.unkeepable if each[1] != _LEFT_OPEN]

    def abandon(self, access: Access | None) -> None:
        """Roll back whatever is still open, without waiting for that."""
        transaction = self._transaction

        def abandon() -> None:
            with transaction.exclusive(cancels=True):
                transaction.disconnect()

        if access:
            access.is_open = False
        if transaction.connection or transaction.is_in_use:
            in_background(abandon)

    @contextmanager
    def _turn(self, client: Client, scope: Scope, *, only_reads: bool) -> Iterator[bool]:
        """Wait until the client may have a turn, or may read in the middle of another's."""
        while True:
            with self._using(scope, client.caller):
                if client.lost_writes:
                    raise Refused(self._why_lost(client))
                holder = self._holder
                is_in_between = self._reads_in_between(client, only_reads)
                if is_in_between is not None:
                    try:
                        yield is_in_between
                    finally:
                        client.last_used = time.monotonic()
                    return
            with self._turn_ended:
                if self._holder is holder:
                    self._turn_ended.wait(_LOOK_UP_EVERY)

    def _reads_in_between(self, client: Client, only_reads: bool) -> bool | None:
        """`None` means that the client must wait."""
        holder = self._holder
        if holder is None or holder is client:
            return False
        idle = time.monotonic() - holder.last_used
        is_nested = holder.caller == client.caller
        if not is_nested and idle < IDLE:
            return None
        if self._pass_over_holder():
            return False
        if only_reads:
            return True
        if is_nested or idle > LONGEST_IDLE:
            raise not_atomic("a write on a second connection, while the first has not committed")
        return None

    def _pass_over_holder(self) -> bool:
        """Take the turn from a client that has only read. It gets another when it goes on."""
        holder = self._holder
        session = self._transaction.session
        if holder is None or session is None:
            return True
        if not holder.has_written:
            scope = self._transaction.scope
            holder.has_written = self._transaction.call(partial(session.has_tool_written, scope))
        if not holder.has_written:
            self._end_turn(commits=True)
        return not holder.has_written

    def _end_turn(self, *, commits: bool) -> None:
        transaction = self._transaction
        session = self._holders_session
        try:
            if commits and session:
                self._refuse_if_stale(session)
                transaction.call(session.commit_tool)
        except BaseException:
            self._roll_back_tool(session)
            raise
        else:
            if not commits:
                self._roll_back_tool(session)
        finally:
            self.reads.end_transaction()
            self._give_up_turn()

    def _roll_back_tool(self, session: Session | None) -> None:
        transaction = self._transaction
        if session is None or transaction.session is not session:
            return
        try:
            transaction.call(session.roll_back_tool)
        except Exception as error:
            with suppress(Exception):  # the attempt hears of it at its next step
                if transaction.has_writes:
                    transaction.lose(f"The database rolled its transaction back: {error}")
            transaction.disconnect()

    def _refuse_if_stale(self, session: Session) -> None:
        if not self.reads.may_be_stale:
            return
        transaction = self._transaction
        scope = transaction.scope

        def refuse(store: Store) -> None:
            self.reads.refuse_if_stale(store, session.by_the_tool(store, scope))

        transaction.call(partial(session.read, refuse, scope))

    def _give_up_turn(self) -> None:
        with self._turn_ended:
            self._holder = self._holders_session = None
            self._turn_ended.notify_all()

    @contextmanager
    def _using(
        self, scope: Scope | None, caller: Caller | None, *, is_ending: bool = False
    ) -> Iterator[None]:
        if os.getpid() != self._process:
            raise not_atomic("a statement from a process that a tool has forked")
        transaction = self._transaction

        def require_access() -> None:
            if scope and not scope.access.is_open:
                raise Refused(GIVEN_UP)
            transaction.require_intact()

        def keep_waiting(gate: Gate) -> None:
            transaction.note_waiting(gate)
            require_access()
            if gate.attempts and self._blocks_the_loop(caller):
                transaction.lose(BLOCKED_LOOP, is_conflict=True)

        with transaction.exclusive():
            transaction.keep_waiting = keep_waiting
            try:
                self._tidy()
                if not is_ending:
                    require_access()
                yield
            finally:
                transaction.keep_waiting = transaction.note_waiting
                self._tidy()

    def _tidy(self) -> None:
        """Notice a session that has gone, and give back one that nobody needs."""
        transaction = self._transaction
        if self._holder and self._holders_session is not transaction.session:
            self._holder.lost_writes = self._holder.has_written
            self._give_up_turn()
        if not (self._holder or self._clients or (transaction.session and transaction.has_writes)):
            transaction.disconnect()
        elif transaction.connection:
            transaction.connection.let_others_write()

    def _session_for(self, client: Client, scope: Scope) -> Session:
        transaction = self._transaction
        session = transaction.session
        database = client.capture.database
        if session and session.database.engine.url != database.engine.url:
            if self._holder or session.has_writes:
                raise not_atomic("the use of a second engine, with another driver or role,")
            transaction.disconnect()
        if scope.path == transaction.comes_first:
            return transaction.connect(database, with_rows=False)
        if transaction.held.entries and not self._pass_over_holder():
            transaction.give_up(AttemptLost(f"{NOT_WRITTEN_AGAIN}\n{_LEFT_OPEN}\n{ADVICE}"))
        return transaction.connect(database)

    def _blocks_the_loop(self, caller: Caller | None) -> bool:
        return bool(
            caller and caller.blocked_loop and caller.blocked_loop is self._transaction.loop
        )

    def _why_lost(self, client: Client) -> str:
        return _ROLLED_BACK if client.scope and client.scope.access.is_open else GIVEN_UP
