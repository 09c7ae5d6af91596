"""The public face of the journal."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from .._errors import SetupError
from .._text import some
from ..verify.compare import build_report
from ..verify.diff.paths import Ignore, PathPattern
from ..verify.expect.changes import Change
from ..verify.report.result import VerificationError
from ..verify.rules.files import Rules
from ..verify.rules.kinds import AtLeast, Require
from ..verify.rules.names import Columns, check_against_schema
from ..verify.spec import Spec
from ..verify.worlds.base import World
from ..verify.worlds.recording import Mode, Recording, RecordingWorld, Work, writing_as
from ..verify.worlds.sql import SqlWorld
from . import attempts
from .atomic.recording import AtomicRecording
from .attempts import UNFINISHED
from .capture.dbapi import JournalConnection
from .capture.scopes import Scope, segment
from .counters import Counters
from .database import Database
from .errors import REFUSAL_MARK, UndoConflict
from .evidence import Evidence, changes_of
from .recording import JournalRecording, enclosing, guarded, write_undoing
from .sqlite.recorder import SqliteRecorder
from .store import Store


class Journal(RecordingWorld):
    """Records whose each write to a database is, so that it can be checked and undone.

    Pass it as `world=` to `task_workers`, `TaskQueueMiddleware` or `with_verification`. It covers
    the database alone. An email or a payment cannot be undone, so make it an `effect`.

    Its methods block, on an async engine too. In a coroutine, call them with `asyncio.to_thread`.

    Args:
        engine: The SQLAlchemy engine that the tools use, sync or async, for SQLite or PostgreSQL.
        exclude: Tables whose writes are allowed, and are neither checked nor undone, such as an
            audit log. `"audit.*"` stands for all the tables of a schema.
        counters: Columns that are only ever added to, such as `"stock.*.quantity"`. An undo
            subtracts, and an approval is of the amount, so other writers are no conflict.

    >>> from sqlalchemy import create_engine, text
    >>> engine = create_engine("sqlite://")
    >>> with engine.begin() as connection:
    ...     _ = connection.execute(text("create table notes (id integer primary key, body)"))
    >>> journal = Journal(engine)
    >>> journal.install()
    >>> with journal.scope("import-7"), engine.begin() as connection:
    ...     _ = connection.execute(text("insert into notes values (1, 'hello')"))
    >>> [(change.op, change.path) for change in journal.changes("import-7")]
    [('insert', ('notes', 1))]
    >>> journal.undo("import-7")
    >>> journal.snapshot()
    {'notes': {}}
    """

    def __init__(
        self, engine: Any, *, exclude: Iterable[str] = (), counters: Iterable[PathPattern] = ()
    ) -> None:
        super().__init__(engine)
        self._database = Database(engine, exclude, Counters(counters))
        self._is_schema_checked = False
        self._tables: Mapping[str, Columns] = {}

    def install(self) -> None:
        """Add the journal's tables and triggers. Repeat it after adding a table to PostgreSQL.

        >>> from sqlalchemy import create_engine
        >>> journal = Journal(create_engine("sqlite://"))
        >>> journal.install()
        >>> journal.install_sql()
        ''
        """

        def install(store: Store) -> str:
            statements = store.install_statements()
            store.refuse_others_tables()
            for statement in statements:
                store.execute(statement)
            return store.installation()

        self._database.capture.installation = self._database.write(install)

    def install_sql(self) -> str:
        """The SQL that `install` would run now, for someone to review or to run by hand.

        >>> from sqlalchemy import create_engine
        >>> Journal(create_engine("sqlite://")).install_sql().split(" (")[0]
        'create table copilot_tools_journal'
        """
        statements = self._database.read(lambda store: store.install_statements())
        return "".join(f"{statement};\n" for statement in statements)

    def uninstall(self) -> None:
        """Remove the journal's tables, triggers and entries. Nothing can be undone afterwards.

        >>> from sqlalchemy import create_engine, inspect
        >>> engine = create_engine("sqlite://")
        >>> Journal(engine).install()
        >>> Journal(engine).uninstall()
        >>> inspect(engine).get_table_names()
        []
        """
        database = self._database

        def uninstall(store: Store) -> None:
            recorder = database.capture.recorder(store.connection.connection)
            if isinstance(recorder, SqliteRecorder):
                recorder.remove_triggers()
            store.uninstall()

        database.write(uninstall)
        database.capture.installation = None

    @contextmanager
    def scope(
        self, name: str, *, rules: Rules = (), ignore: Ignore | None = None
    ) -> Iterator[None]:
        """Record under `name` what this block writes through the engine.

        A scope includes the scopes and tasks inside it. Using a name again adds to its writes.
        Leaving the block undoes nothing, even on an exception.

        Args:
            name: The name for `changes` and `undo`.
            rules: A commit that breaks one raises `Refused`. `AtLeast` and `Require` are judged
                when the block ends, and raise `VerificationError`.
            ignore: Paths that the rules do not see, as in `verify_state`.

        >>> from sqlalchemy import create_engine
        >>> journal = Journal(create_engine("sqlite://"))
        >>> journal.install()
        >>> with journal.scope("idle"):
        ...     pass
        >>> journal.changes("idle")
        []
        """
        spec = Spec.of(ignore=ignore, rules=rules)
        path = enclosing(self._database).path
        with self._scope(name, spec):
            yield
        if any(isinstance(rule, AtLeast | Require) for rule in spec.rules):
            own = attempts.Attempt(
                name, path + _segment(name), "", "", "open", {"values": {}}, None
            )
            seen = self._database.read(lambda store: Evidence(store, own, spec, []).observation())
            report = build_report(seen.before, seen.after, spec, approved=seen.approved)
            if not report.passed:
                raise VerificationError(report)

    def _scope(self, name: str, spec: Spec) -> AbstractContextManager[None]:
        self._check_rules(spec)
        database = self._database
        around = enclosing(self._database)
        path = around.path + _segment(name)
        guards = guarded(database, around, path, spec)
        scope = replace(around, path=path, ended=[], guards=guards)
        return self._entered(replace(scope, exclude=database.exclude, counters=database.counters))

    def _refusing_writes(self, reason: str) -> AbstractContextManager[None]:
        refusal = f"{REFUSAL_MARK}this write. {reason}"
        return self._entered(replace(enclosing(self._database), ended=[], refusal=refusal))

    @contextmanager
    def _entered(self, scope: Scope) -> Iterator[None]:
        try:
            with writing_as({self._database.installation(): scope}):
                yield
        finally:
            scope.ended.append(True)

    def _check_rules(self, spec: Spec) -> None:
        """The tables are read again only if a rule does not fit them as they were."""
        if not self._is_schema_checked:
            self._database.installation()
            self._database.read(Store.check_schema)
            self._is_schema_checked = True
        spec = Spec(rules=spec.rules)

        def check(store: Store) -> None:
            self._tables = store.catalog.columns(store.catalog.included())
            check_against_schema(spec, self._tables)

        try:
            check_against_schema(spec, self._tables)
        except SetupError:
            self._database.read(check)

    def changes(self, name: str) -> list[Change]:
        """What the scope `name` has committed and not undone, net of its own later writes.

        A task's scope is named by its `idempotency_key`. A name that was never used has none.

        >>> from sqlalchemy import create_engine
        >>> journal = Journal(create_engine("sqlite://"))
        >>> journal.install()
        >>> journal.changes("unknown")
        []
        """
        return self._database.read(
            lambda store: list(changes_of(store, store.entries(_named(store, name))))
        )

    def undo(self, name: str) -> None:
        """Undo all that the scope `name` has committed, in one transaction.

        If someone else has since changed the same value, or built on an inserted row, it raises
        `UndoConflict` and changes nothing. Undoing twice is harmless. The calls of effects that
        went with the rows cannot be taken back, and a warning names them.

        >>> from sqlalchemy import create_engine
        >>> journal = Journal(create_engine("sqlite://"))
        >>> journal.install()
        >>> journal.undo("import-7")
        >>> journal.changes("import-7")
        []
        """
        database = self._database
        senders = database.read(lambda store: attempts.with_outbox(store, _named(store, name)))
        self._undo(lambda store: _named(store, name))
        if calls := [call for sender in senders for call in _calls_begun(sender)]:
            warnings.warn(
                f"The rows are undone, but these calls went out, or may have: {some(calls, 20)}.",
                stacklevel=2,
            )

    def prune(self, older_than: timedelta) -> int:
        """Forget old scopes, which then cannot be undone. It returns the count of entries removed.

        An outermost scope goes whole, or not at all. One with an unfinished task or run stays.

        Args:
            older_than: How long ago a scope must have last been used.

        >>> from datetime import timedelta
        >>> from sqlalchemy import create_engine
        >>> journal = Journal(create_engine("sqlite://"))
        >>> journal.install()
        >>> journal.prune(timedelta(days=30))
        0
        """
        if not isinstance(older_than, timedelta):
            raise TypeError(f"older_than must be a timedelta, not {older_than!r}.")

        def prune(store: Store) -> int:
            store.installation()
            entries = store.entries_table
            tasks = store.attempts_table
            root = f"substr(scope, 1, 1 + {store.position}(substr(scope, 2), '/'))"
            cutoff = f"{store.now} - {older_than.total_seconds()}"
            in_use = (
                f"select {root} from {entries} where written_at > {cutoff} union select {root} from"
                f" {tasks} where changed_at > {cutoff} or {UNFINISHED}"
            )
            removed = store.execute(f"delete from {entries} where {root} not in ({in_use})")
            store.execute(f"delete from {tasks} where {root} not in ({in_use})")
            return removed

        return self._database.write(prune)

    def connect(self) -> Any:
        """A DB-API connection from the engine's pool, whose writes are recorded. You close it.

        >>> from contextlib import closing
        >>> from sqlalchemy import create_engine
        >>> with closing(Journal(create_engine("sqlite://")).connect()) as connection:
        ...     connection.execute("select ? + 1", [1]).fetchall()
        [(2,)]
        """
        engine = self._database.engine
        if engine.dialect.is_async:
            raise SetupError(
                "journal.connect() needs a sync engine. Make a second Journal on one for the same "
                "database: the two share their scopes."
            )
        return JournalConnection(engine.connect(), self._database.capture)

    def snapshot(self) -> dict[str, Any]:
        """Read every table, as `SqlWorld` does. No check needs this."""
        database = self._database
        if database.is_sqlite and database.engine.dialect.is_async:
            return SqlWorld(database.engine.url.database, exclude=database.exclude).snapshot()
        return database.call(lambda engine: SqlWorld(engine, exclude=database.exclude).snapshot())

    def copy(self) -> AbstractContextManager[World]:
        """Make a scratch copy for `replay` and `run_trials`, which is watched by snapshots."""
        if self._database.engine.dialect.is_async:
            raise TypeError("A journal on an async engine cannot be copied. Give its URL instead.")
        return SqlWorld(self._database.engine, exclude=self._database.exclude).copy()

    def _begin(
        self, name: str, token: str, spec: Spec, goals: Sequence[Any], work: Work
    ) -> Recording:
        kind = JournalRecording if work.mode is Mode.CONVERSATION else AtomicRecording
        recording = kind(self._database, name, token)
        recording.begin(spec, goals, work)
        return recording

    def _resume(self, saved: Mapping[str, Any]) -> Recording:
        return JournalRecording(self._database, saved["scope"], saved["token"])

    def _undo_tasks(self, keys: Mapping[str, str]) -> None:
        def condition(store: Store) -> str:
            if unknown := [title for key, title in keys.items() if not attempts.find(store, key)]:
                raise SetupError(
                    f"The journal has no record of {some(unknown)}. It was pruned, or this is not "
                    "the database that they ran on. Nothing was changed."
                )
            return _any_of([_named(store, key) for key in keys])

        self._undo(condition)

    def _undo(self, condition: Callable[[Store], str]) -> None:
        try:
            write_undoing(self._database, condition)
        except UndoConflict as conflict:  # without the rows, which may hold redacted values
            raise UndoConflict(str(conflict), conflict.paths) from None

    def _check_concurrency(self, concurrency: int) -> None:
        if concurrency > 1 and self._database.has_one_connection:
            raise SetupError(
                "With StaticPool all workers share one transaction, so their writes cannot be told "
                "apart. Use a SQLite file, or a concurrency of 1."
            )

    def _writers_block_each_other(self) -> bool:
        return self._database.is_sqlite and not self._database.engine.dialect.is_async

    def _refuse_checkpoints_inside(self, thread_id: str) -> None:
        def has_checkpoints(store: Store) -> bool:
            columns = {column[1] for column in store.query("pragma table_info(checkpoints)")}
            found = f"select 1 from checkpoints where thread_id = {store.text(thread_id)} limit 1"
            return {"thread_id", "checkpoint_ns"} <= columns and bool(store.query(found))

        if self._database.is_sqlite and self._database.read(has_checkpoints):
            raise SetupError(
                "The checkpointer is in the journal's SQLite file, which an attempt locks until "
                "it has been checked. Give it a file of its own, or pass `atomic=False`."
            )


def _calls_begun(attempt: attempts.Attempt) -> list[str]:
    """The names of a task's calls that have had a request which is not known to have failed."""
    writes = attempt.baseline["outbox"]
    requests = Counter[int]()
    for event in (event for write in writes for event in write["events"]):
        requests[event["call"]] += {"sending": 1, "failed": -1}.get(event["status"], 0)
    return [writes[0]["calls"][number]["name"] for number in sorted(+requests)]


def _any_of(conditions: Sequence[str]) -> str:
    """They are joined in halves, since SQLite limits how deep an expression may be."""
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"({_any_of(conditions[:half])} or {_any_of(conditions[half:])})"


def _segment(name: str) -> str:
    if not isinstance(name, str) or not name or len(segment(name)) > 1000:
        raise ValueError(f"A scope's name is a short text, not {str(name)[:100]!r}.")
    return segment(name)


def _named(store: Store, name: str) -> str:
    """An SQL condition for the entries of the scope `name`."""
    store.installation()
    path = f"/{_segment(name)}"
    if attempt := attempts.find(store, name):  # a task or a run, which the index can find
        return f"({store.under(attempt.scope)} or {attempts.written_by_hand(store, name)})"
    return f"{store.position}(scope, {store.text(path)}) > 0"
