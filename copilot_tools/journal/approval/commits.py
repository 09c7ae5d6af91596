"""Before a commit: let it go on, refuse it, or pause until a person has decided."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace
from typing import Any, NoReturn

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt
from sqlalchemy import Dialect
from sqlalchemy.util import await_only

from ..._langgraph.interrupts import is_answered, resume_answers
from ..._langgraph.nodes import running_node, running_tool_call, step_memory
from ...verify.plans.requests import Answer, read_answers
from ...verify.spec import Spec
from ...verify.worlds.recording import node_name
from ..capture.recorder import Recorder
from ..capture.scopes import APPROVED
from ..errors import REFUSAL_MARK, Refused, UndoConflict
from ..evidence import changes_of
from ..net import net
from ..postgres.store import PostgresStore
from ..rows import Entry
from ..sqlite.store import SqliteStore
from ..store import Store, TableChanged
from . import notes
from .notes import Note
from .proposals import Proposal, refusal_text
from .rule_check import Finding, Guard, RowId, forget_all

_CATALOG_LIFE = 60.0
"""For how many seconds a connection trusts what it has read of the tables."""
_MOST_APPROVALS = 3
"""How often a person is asked about a commit that is never the same twice."""
_ASKED_BEFORE = "This takes the place of a change that needed approval."
_NOBODY_TO_ASK = (
    f"{REFUSAL_MARK}this transaction, because it needs approval and there is no graph to pause. "
    "Nothing of it was stored."
)


def judged_commit(recorder: Recorder, dialect: Dialect, commit: Callable[[], None]) -> None:
    """Call `commit` if all of the transaction was recorded, and the rules allow it."""
    guarded = GuardedCommit(recorder, dialect) if recorder.guarded else None
    with guarded or nullcontext():
        recorder.before_commit(guarded.check if guarded else None)
        commit()


class GuardedCommit:
    """One transaction that is about to commit in a scope with rules."""

    def __init__(self, recorder: Recorder, dialect: Dialect) -> None:
        self._recorder = recorder
        self._dialect = dialect
        self._scopes = list(recorder.guarded)
        self._guards = list({guard: None for scope in self._scopes for guard in scope.guards})
        self._scope = self._scopes[-1]
        self._has_passed = False
        self._place: list[Any] = []
        """The tool call that makes this commit, and how many it has tried before in this step."""

    def __enter__(self) -> None:
        """The block holds the check and the commit."""

    def __exit__(self, kind: Any, error: BaseException | None, *_: Any) -> None:
        if error and (self._has_passed or not isinstance(error, Refused | GraphInterrupt)):
            self._recorder.store = None
            forget_all()

    def check(self) -> None:
        """Return if the transaction may commit."""
        recorder = self._recorder
        paths = list(recorder.guarded_paths)
        if not (rows := recorder.read_before_commit(paths, self._guards[0].path)):
            return
        is_fresh = recorder.store and time.monotonic() - recorder.store_made < _CATALOG_LIFE
        options = self._scope.exclude, self._scope.counters
        if not is_fresh or (recorder.store.exclude, recorder.store.counters) != options:
            self._renew_store()
        try:
            written = list(recorder.store.read_entries(rows))
        except TableChanged:
            self._renew_store()
            written = list(recorder.store.read_entries(rows))
        store: Store = recorder.store
        self._store = store
        findings = [self._judge(guard, written) for guard in self._guards]
        if any(finding.broken for finding in findings):
            self._refuse(Note("refusal", {"text": refusal_text(findings)}, ""))
        if self._scope.is_plan:
            if any(finding.asked for finding in findings):
                self._mark(paths, f"{APPROVED}with-its-plan/")
        elif any(guard.spec.rules.ask for guard in self._guards):
            # The step will run again, and so would this write.
            if pause := step_memory().get("pause"):
                raise pause
            entries = [entry for _, entry in written]
            commits = step_memory().setdefault("commits", defaultdict(count))
            self._place = [running_tool_call(), next(commits[running_tool_call()])]
            if asking := [f for f in findings if f.asked] or self._as_asked_before(entries):
                self._mark(paths, self._get_approval(asking, entries))
                _approved_rows().update(entry.table.identity(entry.row) for entry in entries)
        self._has_passed = True
        for finding in findings:
            finding.guard.remember(finding.rows)

    def _mark(self, paths: Sequence[str], mark: str) -> None:
        store = self._store
        store.query(
            f"update {store.entries_table} set scope = scope || '{mark}'"
            f" where scope in ({', '.join(map(store.text, paths))})"
        )

    def _renew_store(self) -> None:
        recorder = self._recorder
        kind = SqliteStore if self._dialect.name == "sqlite" else PostgresStore
        connection: Any = SimpleNamespace(connection=recorder.connection, dialect=self._dialect)
        store = kind(connection, self._scope.exclude, self._scope.counters, recorder.run_all)
        for guard in self._guards:  # a table may have been renamed since the scope began
            store.catalog.check_patterns(Spec(rules=guard.spec.rules))
        recorder.store = store
        recorder.store_made = time.monotonic()

    def _judge(self, guard: Guard, written: Sequence[tuple[str, Entry]]) -> Finding:
        guard.catch_up(self._store, self._recorder.mark_of_transaction)
        own = net(entry for path, entry in written if path.startswith(guard.path))
        goals = [s.task_changes for s in self._scopes if s.task_changes is not None]
        approved = _approved_rows() if guard.spec.rules.ask else ()
        return guard.judge(self._store, own, goals, approved)

    def _as_asked_before(self, entries: Sequence[Entry]) -> list[Finding]:
        """A transaction that a person was asked about still needs them if it has become smaller."""
        if not is_answered():
            return []
        names = (_question_name(running_node(), n) for n in range(len(resume_answers()) + 1))
        questions = filter(None, (notes.named(self._store, name) for name in names))
        if not any(question.facts.get("place") == self._place for question in questions):
            return []
        guard = next(guard for guard in self._guards if guard.spec.rules.ask)
        paths = (change.path for change in changes_of(self._store, entries))
        return [Finding(guard, asked=dict.fromkeys(paths, _ASKED_BEFORE))]

    def _roll_back_and_note(self, note: Note, name: str | None = None) -> None:
        self._recorder.boundary.rollback()
        notes.add(self._store, self._scope.path, note, name)
        self._recorder.boundary.commit()

    def _refuse(self, note: Note) -> NoReturn:
        self._roll_back_and_note(note)
        raise Refused(note.facts["text"])

    def _get_approval(self, asking: Sequence[Finding], entries: Sequence[Entry]) -> str:
        """Give the mark of an approval of exactly this change, or raise.

        LangGraph hands a step its answers by position, whatever is being asked by then. So each
        question is noted under its position, with a fingerprint of the change that it showed.
        """
        if not (node := running_node()):
            self._refuse(Note("refusal", {"text": _NOBODY_TO_ASK}, ""))
        store = self._store
        memory = step_memory()
        earlier = store.entries_with_scopes(self._by_running_step(node), strict=False)
        proposal = Proposal(store, asking, entries, [entry for _, entry in earlier])
        for rejection in notes.rejections(store, asking[0].guard.path):
            if proposal.repeats(rejection):
                self._refuse(rejection)
        is_news = False
        while True:
            heard = self._answered(node)[: memory.get("heard", 0)]
            in_vain = 0
            for name, question, answer in heard:
                mark = f"{APPROVED}{name.removeprefix('#')}/"
                if answer and answer.type == "approve":
                    if proposal.is_shown_by(question) and not self._is_used(mark):
                        return mark
                    in_vain += question.facts["place"] == self._place
                elif answer:
                    # It also holds if the change has moved, or a person could never say no to it.
                    is_ours = name == heard[-1][0] and question.facts["place"][0] == self._place[0]
                    if proposal.repeats(question) or (is_news and is_ours):
                        self._refuse(proposal.rejection(question, answer.message))
            if in_vain >= _MOST_APPROVALS:
                self._refuse(proposal.never_the_same(heard[-1][1]))
            try:
                interrupt(proposal.request(*heard[-1][1:]) if heard else proposal.request())
            except GraphInterrupt as pause:
                memory["pause"] = pause
                name = _question_name(node, len(resume_answers()))
                self._roll_back_and_note(proposal.question(self._place), name)
                self._undo_step(node)
                raise
            memory["heard"] = memory.get("heard", 0) + 1
            is_news = True

    def _answered(self, node: str) -> list[tuple[str, Note, Answer | None]]:
        """The running step's questions that have an answer, in order."""
        return [
            (name, question, next(iter(read_answers(answer, 1) or ()), None))
            for position, answer in enumerate(resume_answers())
            if (question := notes.named(self._store, name := _question_name(node, position)))
        ]

    def _is_used(self, mark: str) -> bool:
        store = self._store
        marked = f"{store.position}(scope, '{mark}') > 0"
        return store.has_entries(f"{store.under(self._guards[0].path)} and {marked}")

    def _by_running_step(self, node: str) -> str:
        """A condition for what was committed by the nodes that a resume would run again."""
        store = self._store
        parts = node.split("|")
        names = (node_name("|".join(parts[:length])) for length in range(1, len(parts) + 1))
        in_step = " or ".join(f"{store.position}(scope, '/@{name}/') > 0" for name in names)
        is_earlier = f"{store.position}(scope, '{self._recorder.mark_of_transaction}') = 0"
        return f"{store.under(self._guards[0].path)} and ({in_step}) and {is_earlier}"

    def _undo_step(self, node: str) -> None:
        """A task or a run does this when it is resumed. A bare scope does not see the resume."""
        undo = self._guards[0].undo
        condition = self._by_running_step(node)
        if self._scope.is_resumed or not undo:
            return
        has_entries = self._store.has_entries(condition)
        self._recorder.connection.rollback()
        try:
            if has_entries and self._dialect.is_async:
                await_only(asyncio.to_thread(undo, condition))
            elif has_entries:
                undo(condition)
        except UndoConflict as conflict:
            del step_memory()["pause"]
            raise Refused(
                f"{REFUSAL_MARK}this transaction. It needs approval, and the step that makes it "
                f"cannot run again, because that would repeat its earlier writes. {conflict}"
            ) from None


def _approved_rows() -> set[RowId]:
    """The rows of the transactions that a person has approved in the running tool call."""
    by_call: dict[Any, set[RowId]] = step_memory().setdefault("approved", {})
    return by_call.setdefault(running_tool_call(), set())


def _question_name(node: str, position: int) -> str:
    return f"#{node_name(node)}-{position}"
