"""The life of one attempt or run in the journal: open, closed, and then kept or undone."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from sqlalchemy.exc import DBAPIError, IntegrityError, InterfaceError, OperationalError

from .._errors import SetupError
from ..verify.spec import Spec
from ..verify.worlds.recording import (
    Doubt,
    Observation,
    Recording,
    Refusal,
    State,
    Work,
    Writer,
    writers,
)
from . import attempts
from .approval import notes
from .approval.rule_check import Guard, forget_all
from .attempts import UNSETTLED, Attempt
from .capture.engine import give_up
from .capture.scopes import Scope, segment
from .conflicts import Conflicted
from .database import Database, NotPermitted
from .errors import UndoConflict
from .evidence import Evidence
from .goals import Goals
from .net import net
from .store import Store, TableChanged
from .unchecked import other_tasks, remember_stuck, writes_to
from .undo import undo_entries

T = TypeVar("T")
WAIT_FOR_OTHER_TASKS = 30.0
"""How many seconds an undo waits for a task in its way, which may be undone itself."""
_NOT_APART = (
    "Nothing was undone, because a task has sent calls of effects, and its writes cannot be told "
    "from the others. Give the workers or the middleware the same journal."
)
_at_work: set[str] = set()
"""The tokens of this process's attempts that have no thread and have not ended."""


def enclosing(database: Database) -> Scope:
    """The scope of the running code, or the root of all scopes."""
    found = writers.get().get(database.installation())
    return cast(Scope, found) or Scope("/", database.exclude, counters=database.counters)


def write_undoing(
    database: Database, find: Callable[[Store], str], *, was_stuck: bool = False
) -> None:
    """Undo the entries that meet the SQL condition which `find` gives."""

    def undo(store: Store) -> None:
        recorder = database.capture.recorder(store.connection.connection)
        undo_entries(store, recorder, find(store), was_stuck=was_stuck)

    try:
        database.write(undo)
    except (DBAPIError, NotPermitted) as error:
        # A deferred constraint or trigger can refuse it as late as the commit.
        if isinstance(error, OperationalError | InterfaceError):
            raise
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise UndoConflict(
            f"Nothing was undone, because the database refused it: {cause}"
        ) from None
    forget_all()


def guarded(database: Database, around: Scope, path: str, spec: Spec) -> tuple[Guard, ...]:
    """The guards of a scope at `path`, which has the spec's rules and is inside `around`."""

    def undo(condition: str) -> None:
        write_undoing(database, lambda _: condition)

    if not spec.rules.before_commit():
        return around.guards
    return (*around.guards, Guard(path, spec, undo))


class JournalRecording(Recording):
    """A row of the table of attempts, as long as it holds `token`."""

    def __init__(self, database: Database, name: str, token: str, part: str = "") -> None:
        self._database = database
        self.name = name
        self._token = token
        self._part = part
        self._parent = enclosing(database)
        self._path: str | None = None
        self._begun: Attempt
        """Its row, as `begin` or `restart` left it."""

    def begin(self, spec: Spec, goals: Sequence[Any], work: Work) -> None:
        name = self.name

        def begin(store: Store) -> None:
            store.read_ahead(store.queries_of_a_start())
            store.read_ahead(attempts.queries_of_a_start(store, name, work.origin))
            self._database.capture.installation = store.installation()
            store.check_schema()
            store.catalog.check_patterns(spec)
            attempts.require_open(store, self._parent.token)
            old = attempts.find(store, name, lock=True) or self._broken_off(store, work)
            if old and old.state != "undone" and old.baseline["work"] != work.content:
                attempts.set_aside(store, old)
                old = None
            self.name = old.name if old else name
            self.is_from_another_job = self.name != name
            if old and old.token == self._token and not store.has_entries(store.under(old.scope)):
                self._begun = old
                return
            if old and old.state != "undone":
                self._take_over(store, old)
            else:
                facts = {"work": work.content, "origin": work.origin, **self._facts_of_mode()}
                self._start(store, facts | _baseline(store, spec, goals), work.kind)

        if work.kind == "task without a thread":
            _at_work.add(self._token)
        for _ in range(100):
            with suppress(IntegrityError):  # another run has just begun under the same name
                return self._database.write(begin)
        return self._database.write(begin)

    def _facts_of_mode(self) -> dict[str, Any]:
        """What an attempt's baseline must say of the way in which it is made."""
        return {}

    def _broken_off(self, store: Store, work: Work) -> Attempt | None:
        """The same task in another job, which never settled it and may have left writes."""
        for other in attempts.unsettled_from(store, work.origin) if work.origin else ():
            if other.baseline["work"] == work.content and other.token not in _at_work:
                return other
        return None

    def _start(self, store: Store, baseline: dict[str, Any], kind: str) -> None:
        own = f"/{segment(self.name)}"
        path = f"{self._parent.path}{own[1:]}#{self._token}/"
        # A user may have worked under the task's key with `journal.scope`.
        if store.has_entries(by_hand := attempts.written_by_hand(store, self.name)):
            attempts.move(store, own, path, by_hand)
            self.earlier = "open"
        state: State = "closed" if self.earlier else "open"
        self._begun = Attempt(self.name, path, self._token, kind, state, baseline, None)
        attempts.add(store, self._begun)

    def _take_over(self, store: Store, old: Attempt) -> None:
        self.earlier = "done" if old.state == "sending" else old.state
        self.result = old.result
        self.output = old.baseline.get("output")
        self.is_inherited = self.earlier == "done" and self._path_here(old) != old.scope
        state: State = old.state if old.state in ("sending", "done", "paused") else "closed"
        self._begun = old._replace(token=self._token, state=state)
        attempts.put(store, self._begun)
        if state == "closed":
            attempts.set_state(store, f"{store.under(old.scope)} and state = 'open'", "closed")

    def _row(self, store: Store, *, lock: bool = False) -> Attempt:
        if attempt := attempts.find(store, self._token, by="token", lock=lock):
            self._path = attempt.scope
            return attempt
        if attempt := attempts.find(store, self.name, lock=lock):
            # A worker's own checkpoint has the token that its attempt had before a pause.
            is_running = self._parent.access or self._parent.token == attempt.token
            if is_running and self._parent.path.startswith(attempt.scope):
                return attempt
            raise SetupError(
                f"Another run has taken over the scope {self.name!r}, so this one stops. Run a "
                "thread in one place at a time, and give each job a thread id of its own."
            )
        raise SetupError(
            f"The journal has no scope {self.name!r}. It was pruned, or this is not the "
            "database that the run began on."
        )

    def _change(self, work: Callable[[Store, Attempt], T]) -> T:
        return self._database.write(lambda store: work(store, self._row(store, lock=True)))

    def _look(self, work: Callable[[Store, Attempt], T]) -> T:
        return self._read(lambda store: work(store, self._row(store)))

    def _read(self, work: Callable[[Store], T]) -> T:
        return self._database.read(work)

    def _commit(self, work: Callable[[Store, Attempt], None]) -> None:
        self._change(work)

    def _own(self, store: Store, attempt: Attempt) -> str:
        if not self._part.startswith("@node-"):
            return store.under(attempt.scope + self._part)
        rest = f"substr(scope, {len(attempt.scope)})"
        return (
            f"({store.under(attempt.scope)} and {store.position}({rest}, '/{self._part}') > 0"
            f" and {store.position}({rest}, '#') = 0)"
        )

    def _adopted(self, store: Store, attempt: Attempt) -> Attempt:
        """A task that an earlier run began becomes a part of the run that goes on with it."""
        if (path := self._path_here(attempt)) != attempt.scope:
            attempts.move(store, attempt.scope, path)
        return attempt._replace(scope=path)

    def _path_here(self, attempt: Attempt) -> str:
        if self._parent.path.startswith(attempt.scope):
            return attempt.scope
        return self._parent.path + "/".join(attempt.scope.split("/")[-3:])

    def save(self) -> dict[str, Any]:
        return {"scope": self.name, "token": self._token}

    def open(self, spec: Spec) -> Mapping[str, Writer]:
        def reopen(store: Store, attempt: Attempt) -> Attempt:
            attempt = self._adopted(store, attempt)
            if attempt.state in ("paused", "closed"):
                attempts.require_open(store, self._parent.token)
                attempts.put(store, attempt._replace(state="open"))
            return attempt

        attempt = self._look(lambda _, attempt: attempt)
        if attempt.state != "open" or self._path_here(attempt) != attempt.scope:
            attempt = self._change(reopen)
        self._path = attempt.scope
        guards = guarded(self._database, self._parent, attempt.scope, spec)
        scope = Scope(
            attempt.scope + self._part,
            self._database.exclude,
            self._token,
            guards=guards,
            task_changes=spec.changes if guards and attempt.kind != "run" else None,
            counters=self._database.counters,
            access=self._parent.access,
            is_plan=self._parent.is_plan,
        )
        return {self._database.installation(): scope}

    def reopen(self) -> None:
        def reopen(store: Store, attempt: Attempt) -> None:
            if attempt.state in ("done", "stuck"):
                attempts.put(store, attempt._replace(state="closed"))

        self._change(reopen)

    def refusals(self, spec: Spec) -> list[Refusal]:
        if not spec.rules and not self._parent.guards:
            return []
        return self._look(lambda store, attempt: notes.refusals(store, attempt.scope))

    def close(self, *, paused: bool = False) -> None:
        def close(store: Store, attempt: Attempt) -> None:
            # A task may be left open for a later turn, so the end of a run does not close it.
            alone = paused or attempt.kind == "run"
            which = f"token = '{self._token}'" if alone else store.under(attempt.scope)
            attempts.set_state(
                store, f"{which} and state = 'open'", "paused" if paused else "closed"
            )

        give_up(self._path or self._look(lambda _, attempt: attempt.scope))
        self._change(close)

    def observe(self, spec: Spec, goals: Sequence[Any]) -> Observation:
        def observe(store: Store, attempt: Attempt) -> Observation:
            try:
                seen = Evidence(store, attempt, spec, goals).observation()
            except TableChanged as error:
                return Observation({}, {}, [Doubt((), str(error))])
            if attempt.state == "undone":
                return seen._replace(doubts=[Doubt((), "All of its writes have been undone.")])
            return seen

        return self._look(observe)

    def has_writes(self) -> bool:
        def has_writes(store: Store, attempt: Attempt) -> bool:
            found = store.entries_with_scopes(self._own(store, attempt), strict=False)
            return bool(net(entry for _, entry in found))

        return self._look(has_writes)

    def nodes_that_wrote(self) -> set[str]:
        def paths(store: Store, attempt: Attempt) -> list[Any]:
            rest = f"substr(scope, {len(attempt.scope)})"
            return store.query(
                f"select distinct {rest} from {store.entries_table} where undone_at is null"
                f" and {store.under(attempt.scope)} and {store.position}({rest}, '#') = 0"
            )

        return self._nodes_in(path for (path,) in self._look(paths))

    def _nodes_in(self, paths: Iterable[str]) -> set[str]:
        return {node for path in paths for node in re.findall(r"@(node-\w+)", path)}

    def release(self) -> None:
        if not self._part:
            _at_work.discard(self._token)

    def keep(self, result: str | None = None, output: Any = None, outbox: Any = None) -> None:
        def keep(store: Store, attempt: Attempt) -> None:
            if attempt.state != "undone":
                attempt = attempt if attempt.state == "done" else self._adopted(store, attempt)
                facts = attempt.baseline | ({} if output is None else {"output": output})
                facts |= {"outbox": [outbox]} if outbox else {}
                facts.pop("held", None)
                state: State = "sending" if outbox else "done"
                attempts.put(store, attempt._replace(state=state, result=result, baseline=facts))
                if attempt.kind != "run":  # tasks that were left open inside it stand with it
                    attempts.set_state(
                        store, f"{store.under(attempt.scope)} and {UNSETTLED}", "done"
                    )
            elif attempt.kind != "run":
                raise SetupError(f"The scope {self.name!r} was undone while it was being checked.")

        self._commit(keep)
        if not outbox:
            self.release()

    def outbox(self) -> list[dict[str, Any]]:
        attempt = self._look(lambda _, attempt: attempt)
        return [] if attempt.state == "undone" else attempt.baseline.get("outbox", [])

    def add_to_outbox(self, write: dict[str, Any]) -> None:
        def add(store: Store, attempt: Attempt) -> None:
            facts = attempt.baseline | {"outbox": [*attempt.baseline["outbox"], write]}
            state: State = "done" if write["finished"] else "sending"
            state = "undone" if attempt.state == "undone" else state
            attempts.put(store, attempt._replace(state=state, baseline=facts))

        self._change(add)

    def undo(self, spare: Collection[str] = ()) -> str | None:
        rest = self._database.read(partial(attempts.outside, names=spare)) if spare else "1 = 1"
        if rest is None:
            self._note("stuck")
        conflict = _NOT_APART if rest is None else self._undo_when_free(rest)
        self.release()
        return conflict

    def _undo_when_free(self, rest: str) -> str | None:
        give_up((self._path or self._look(lambda _, attempt: attempt.scope)) + self._part)
        deadline = time.monotonic() + WAIT_FOR_OTHER_TASKS
        pause = 0.01
        along: set[str] = set()

        def condition(store: Store) -> str:
            attempt = self._row(store, lock=True)
            others = other_tasks(store, attempt.scope) if along else []
            paths = [
                other.scope for other in others if other.state == "failing" and other.scope in along
            ]
            parts = [self._own(store, attempt), *map(store.under, paths)]
            return f"({' or '.join(parts)}) and {rest}"

        was_unexplained = False
        while True:
            try:
                write_undoing(self._database, condition, was_stuck=self.earlier == "stuck")
                return None
            except UndoConflict as conflict:
                found = self._look(partial(_tasks_in_the_way, conflict))
                # Waiting cannot help with a task whose undo has just failed together with this.
                in_the_way = {
                    p for p, state in found.items() if state != "failing" or p not in along
                }
                # One more try, since the task that was in the way may just have been undone.
                if (was_unexplained and not in_the_way) or time.monotonic() > deadline:
                    self._note("stuck")
                    self._look(lambda store, attempt: remember_stuck(store, attempt.scope))
                    return str(conflict)
                was_unexplained = not in_the_way
            # Tasks whose writes are interleaved can be undone only together.
            self._note("failing")
            along |= in_the_way
            time.sleep(pause := min(1, pause * 2))

    def _note(self, state: State) -> None:
        def note(store: Store, attempt: Attempt) -> None:
            if attempt.state not in (state, "undone") and not self._part:
                attempts.put(store, attempt._replace(state=state))

        self._change(note)

    def restart(self, spec: Spec, goals: Sequence[Any]) -> None:
        def restart(store: Store, attempt: Attempt) -> None:
            baseline = attempt.baseline | _baseline(store, spec, goals) | self._facts_of_mode()
            baseline.pop("held", None)
            self._begun = attempt._replace(state="closed", baseline=baseline)
            attempts.put(store, self._begun)

        self._change(restart)
        self.earlier = "closed"

    def part(self, name: str) -> Recording:
        return JournalRecording(self._database, self.name, self._token, f"@{segment(name)}")


def _tasks_in_the_way(conflict: UndoConflict, store: Store, attempt: Attempt) -> dict[str, State]:
    """The tasks that wrote the rows in conflict, and may yet be undone themselves, by path."""
    found = conflict.conflicts if isinstance(conflict, Conflicted) else ()
    rows = {(each.table, each.table.key_of(each.row)) for each in found}
    others = [other for other in other_tasks(store, attempt.scope) if other.state != "stuck"]
    return {
        other.scope: other.state
        for table in {table for table, _ in rows}
        for other, writes in writes_to(table, store, others)
        if any((table, key) in rows for key in writes)
    }


def _baseline(store: Store, spec: Spec, goals: Sequence[Any]) -> dict[str, Any]:
    return {"began": store.clock(), **Goals(store, spec, goals).baseline()}
