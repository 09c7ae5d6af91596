"""An attempt whose writes stay in one open transaction until it is kept."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._steps import served_loop
from ...verify.plans.signatures import Signer
from ...verify.spec import Spec
from ...verify.worlds.recording import (
    AttemptLost,
    Mode,
    PlannedRows,
    Refusal,
    Work,
    Writer,
    writing_as,
)
from .. import attempts
from ..approval.fingerprints import Normaliser, net_rows, record_changes
from ..attempts import Attempt
from ..capture.scopes import APPROVED, Scope
from ..conflicts import Conflicted
from ..recording import JournalRecording, guarded
from ..store import Store
from .held_rows import HeldRows
from .stale_plans import on_present_rows
from .stale_reads import Reads
from .transaction import Transaction
from .turns import Access, Turns

_HELD = "held"
"""The key in an attempt's baseline for the rows that it has set aside."""


class AtomicRecording(JournalRecording):
    """A task of `task_workers`. An attempt that began without a transaction also ends without."""

    _transaction: Transaction | None = None
    _turns: Turns
    _access: Access | None = None
    _is_stored = False
    """Whether `suspend` has stored the rows that are set aside."""

    def begin(self, spec: Spec, goals: Sequence[Any], work: Work) -> None:
        self._wants_transaction = work.mode is not Mode.UNDONE and self._parent.access is None
        self._is_plan = work.mode.is_plan
        super().begin(spec, goals, work)
        attempt = self._begun
        if not attempt.baseline.get("atomic") or self.earlier == "done":
            return
        stored = attempt.baseline.get(_HELD)
        if self.earlier and stored is None:
            self.earlier = "lost"
        self._new_transaction(attempt, HeldRows.load(stored) if stored else HeldRows())

    def _facts_of_mode(self) -> dict[str, Any]:
        return {"atomic": self._wants_transaction}

    def _new_transaction(self, attempt: Attempt, held: HeldRows) -> None:
        database = self._database
        scope = Scope(
            attempt.scope, database.exclude, counters=database.counters, is_plan=self._is_plan
        )
        self.began = attempt.baseline["began"]
        self._transaction = Transaction(database, scope, held)
        self._turns = Turns(self._transaction, Reads(held.reads))

    @property
    def is_atomic(self) -> bool:
        return self._transaction is not None

    def _read(self, work: Any) -> Any:
        if (transaction := self._transaction) is None:
            return super()._read(work)
        with transaction.exclusive():
            return transaction.read(work, self._database)

    def _open_access(self) -> Access:
        assert self._transaction is not None
        self._transaction.loop = served_loop.get()
        self._access = Access(self._turns)
        return self._access

    def _with_rules(self, spec: Spec, path: str) -> Scope:
        assert self._transaction is not None
        guards = guarded(self._database, self._parent, path, spec)
        changes = spec.changes if guards else None
        scope = replace(self._transaction.scope, path=path, guards=guards, task_changes=changes)
        self._transaction.scope = scope
        return scope

    def open(self, spec: Spec) -> Mapping[str, Writer]:
        if self._transaction is None:
            return super().open(spec)

        def open(store: Store, attempt: Attempt) -> Attempt:
            attempt = self._adopted(store, attempt)
            attempts.require_open(store, self._parent.token)
            # The stored rows are out of date from now on.
            facts = {name: value for name, value in attempt.baseline.items() if name != _HELD}
            state = "open" if attempt.state in ("paused", "closed") else attempt.state
            attempts.put(store, attempt._replace(state=state, baseline=facts))
            return attempt

        attempt = self._change(open) if self.earlier else self._begun
        self._path = attempt.scope
        scope = replace(self._with_rules(spec, attempt.scope), access=self._open_access())
        return {self._database.installation(): scope}

    def checking(self, spec: Spec) -> Mapping[str, Writer]:
        if self._transaction is None:
            return {}
        self.close()
        self._turns.note_end_of_work()
        self._with_rules(spec, self._transaction.scope.path)
        scope = replace(self._parent, token="", access=self._open_access())
        return {self._database.installation(): scope}

    def close(self, *, paused: bool = False) -> None:
        if self._transaction is None:
            return super().close(paused=paused)
        if access := self._access:
            self._access = None
            self._turns.shut_out(access)
        return None

    def require_intact(self) -> None:
        if transaction := self._transaction:
            with transaction.exclusive():
                transaction.require_intact()
                if transaction.held.entries or transaction.held.lost:
                    transaction.connect()

    def refusals(self, spec: Spec) -> list[Refusal]:
        conflicts = self._turns.conflicts.values() if self._transaction else ()
        return [*super().refusals(spec), *(Refusal("conflict", text, True) for text in conflicts)]

    @property
    def has_set_aside(self) -> bool:
        return self._is_stored and bool(self._transaction and self._transaction.held.entries)

    @property
    def has_conflicted(self) -> bool:
        return bool(self._transaction and self._transaction.has_conflicted)

    def is_waiting(self) -> bool:
        if (transaction := self._transaction) is None or not transaction.is_in_use:
            return False
        if time.monotonic() - transaction.waited_at < 0.2:
            return True
        connection = transaction.connection
        return bool(connection and connection.waits_for_another_attempt())

    def suspend(self) -> None:
        if (transaction := self._transaction) is None:
            return
        if self._is_stored and not transaction.connection:
            return
        self.close()
        with transaction.exclusive(), suppress(AttemptLost):
            transaction.require_intact()
            transaction.set_aside()

        def store_rows(store: Store, attempt: Attempt) -> None:
            facts = {name: value for name, value in attempt.baseline.items() if name != _HELD}
            transaction.held.reads = self._turns.reads.save(store)
            facts |= {} if transaction.loss else {_HELD: transaction.held.save()}
            if attempt.state in ("open", "closed", "paused"):
                attempts.put(store, attempt._replace(state="paused", baseline=facts))

        if self.earlier != "lost":
            self._change(store_rows)
        transaction.require_intact()
        self._is_stored = True

    def planned_rows(
        self, signer: Signer, generated: Mapping[str, Sequence[str]] | None
    ) -> PlannedRows:
        if (transaction := self._transaction) is None:
            return super().planned_rows(signer, generated)

        def read(store: Store) -> PlannedRows:
            written = list(store.entries_with_scopes(store.under(transaction.scope.path)))
            rows = net_rows(store, [entry for _, entry in written])
            normaliser = Normaliser(store, rows, [], signer.is_ignored, generated)
            is_asked = any(APPROVED in path for path, _ in written)
            # A plan shows whole rows, so whoever agrees to it agrees to all of their values.
            items = normaliser.sign(rows, signer, is_shown_whole=lambda table, row: True)
            unshown = transaction.without_images(store)
            changes = record_changes(rows)
            return PlannedRows(changes, items, normaliser.generated, is_asked, unshown)

        self.require_intact()
        planned: PlannedRows = self._read(read)
        return planned

    def expect_rows_unchanged(self, spec: Spec) -> None:
        if transaction := self._transaction:
            transaction.spec_of_plan = spec

    def require_rows_unchanged(self, spec: Spec) -> None:
        if (transaction := self._transaction) is None:
            return

        def compare(store: Store) -> None:
            rows = store.read_entries(transaction.held.entries, strict=False)
            on_present_rows(store, [entry for _, entry in rows], spec, locks=False)

        try:
            self._database.read(compare)
        except Conflicted as conflict:
            raise AttemptLost(f"Its plan is stale. {conflict.causes.strip()}.", "free") from None

    def release(self) -> None:
        super().release()
        if self._transaction:
            self._transaction = None
            self._turns.abandon(self._access)

    def has_writes(self) -> bool:
        if (transaction := self._transaction) is None:
            return super().has_writes()
        if transaction.held.entries:
            return True
        try:
            return transaction.has_writes and super().has_writes()
        except AttemptLost:
            return False

    def nodes_that_wrote(self) -> set[str]:
        if (transaction := self._transaction) is None:
            return super().nodes_that_wrote()
        return self._nodes_in(transaction.held.paths())

    def put_first(self, node: str | None) -> None:
        if transaction := self._transaction:
            transaction.comes_first = node and f"{transaction.scope.path}@{node}/"

    def undo_node(self, node: str) -> str | None:
        if (transaction := self._transaction) is None:
            return super().undo_node(node)
        with transaction.exclusive():
            if transaction.held.paths():
                transaction.held.drop_node(node)
                return None
        scope = replace(transaction.scope, access=self._access)
        with writing_as({self._database.installation(): scope}):
            return super().undo_node(node)

    def keep(self, result: str | None = None, output: Any = None, outbox: Any = None) -> None:
        self.close()
        super().keep(result, output, outbox)
        self._transaction = None

    def _commit(self, work: Any) -> None:
        if (transaction := self._transaction) is None:
            return super()._commit(work)
        try:
            with transaction.exclusive():
                transaction.commit(lambda store: work(store, self._row(store, lock=True)))
        except AttemptLost:
            # The connection may have broken after the server had made the commit.
            if self._change(lambda _, attempt: attempt.state) not in ("done", "sending"):
                raise
        return None

    def undo(self, spare: Collection[str] = ()) -> str | None:
        if transaction := self._transaction:
            self.close()
            with transaction.exclusive():
                transaction.roll_back()
            self._transaction = None
        return super().undo(spare)

    def restart(self, spec: Spec, goals: Sequence[Any]) -> None:
        super().restart(spec, goals)
        if self._wants_transaction:
            self._new_transaction(self._begun, HeldRows())
