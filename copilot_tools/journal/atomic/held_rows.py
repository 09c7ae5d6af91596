"""Keep an attempt's exact row images while it holds no locks, and write them again afterwards.

The user's triggers run again. Where the same rows cannot be had, as in an audit table that only
takes inserts, those that the triggers make this time stand. The attempt fails if a trigger alters
the value being written or needs several rows at once, if it has sent a `NOTIFY`, if a tool's
transaction is still open, or if an excluded table's row refers to a new one.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ..._errors import refuse_newer
from ...verify.spec import Spec
from ..approval.rule_check import forget_all
from ..attempts import Attempt
from ..capture.recorder import Recorder
from ..capture.scopes import Scope
from ..errors import UndoConflict
from ..net import net
from ..rows import ROWID, Cell, Entry, Row
from ..store import ENTRY_COLUMNS, Store, TableChanged
from .redo import redo
from .stale_plans import on_present_rows

HELD_ROWS_VERSION = 1
_ROWS_IN_A_STATEMENT = 100
_ATTEMPT_COLUMNS = [*Attempt._fields, "changed_at"]


@dataclass
class HeldRows:
    """Entries that have been rolled back, and are still the attempt's."""

    entries: list[list[Any]] = field(default_factory=list)
    """Each has the `ENTRY_COLUMNS`, with a path that starts where the attempt's own ends."""
    last_notes: list[str] = field(default_factory=list)
    """The names of the refusals and questions after which nothing was written."""
    targets: list[str] = field(default_factory=list)
    """The names of the tables that the tools' own statements wrote to."""
    lost: list[list[str]] = field(default_factory=list)
    """What could not be kept, as a path and a cause. It does no harm if its node runs again."""
    reads: dict[str, float] = field(default_factory=dict)
    """When it first read each table, by the database's clock."""

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Self:
        refuse_newer("A paused attempt", stored["version"], HELD_ROWS_VERSION)
        return cls(**{name: value for name, value in stored.items() if name != "version"})

    def paths(self) -> list[str]:
        """Those of the attempt's own nodes, and not of a task inside it."""
        return [path for path, *_ in (*self.entries, *self.lost) if "#" not in path]

    def drop_node(self, node: str) -> None:
        dropped = {path for path in self.paths() if f"@{node}/" in path}
        self.entries = [entry for entry in self.entries if entry[0] not in dropped]
        self.lost = [loss for loss in self.lost if loss[0] not in dropped]

    def save(self) -> dict[str, Any]:
        return {"version": HELD_ROWS_VERSION, **vars(self)}

    @classmethod
    def read(cls, store: Store, path: str, targets: set[str]) -> Self:
        """What the open transaction has written under `path`."""
        rows = store.query(
            f"select {store.entry_order}, {ENTRY_COLUMNS} from {store.entries_table}"
            f" where {store.under(path)} and undone_at is null order by {store.entry_order}"
        )
        latest = rows[-1][0] if rows else 0
        last_notes = [
            name for name, facts in _notes(store, path) if float(facts["after"]) >= latest
        ]
        entries = [[scope.removeprefix(path), *rest] for _, scope, *rest in rows]
        recorded = {table.name.lower() for table in store.catalog.included().values()}
        return cls(entries, last_notes, sorted(targets & recorded))

    def write_again(
        self, store: Store, recorder: Recorder, scope: Scope, spec_of_plan: Spec | None
    ) -> None:
        """Write the rows as an undo does, but forwards. It raises `UndoConflict` if they moved."""
        rows = [[scope.path + path, *rest] for path, *rest in self.entries]
        try:
            paths, entries = zip(*store.read_entries(rows), strict=True)
        except TableChanged as error:
            raise UndoConflict(str(error)) from None
        for guard in scope.guards:  # the lock by which commits under the same rules take turns
            recorder.read_before_commit([""], guard.path)
        wanted = on_present_rows(store, entries, spec_of_plan) if spec_of_plan else entries
        written = redo(store, recorder, wanted, self.targets)
        _judge(store, scope, written)
        _insert(store, paths, written)
        ((last_entry,),) = store.query(f"select {store.last_entry}")
        for name, facts in _notes(store, scope.path):
            if name in self.last_notes:
                moved = store.text(json.dumps(facts | {"after": str(last_entry)}))
                store.execute(
                    f"update {store.attempts_table} set baseline = {moved}"
                    f" where name = {store.text(name)}"
                )


def _notes(store: Store, path: str) -> list[tuple[str, dict[str, Any]]]:
    found = store.query(
        f"select name, baseline from {store.attempts_table} where {store.under(path)}"
        " and kind in ('refusal', 'rejection', 'question')"
    )
    return [(name, json.loads(facts)) for name, facts in found]


def _judge(store: Store, scope: Scope, entries: list[Entry]) -> None:
    """Other tasks may have used up what a rule of the run around them allows."""
    forget_all()
    goals = [] if scope.task_changes is None else [scope.task_changes]
    try:
        for guard in scope.guards:
            guard.catch_up(store, "@none/")
            if broken := guard.judge(store, net(entries), goals).broken:
                raise UndoConflict(f"They would now break a rule. {next(iter(broken))}")
    finally:
        forget_all()


def _insert(store: Store, paths: tuple[str, ...], entries: list[Entry]) -> None:
    has_token = store.connection.dialect.name == "postgresql"
    now = store.clock()
    rows = []
    for number, (path, entry) in enumerate(zip(paths, entries, strict=True)):
        names = [*entry.row, *[ROWID] * any(entry.rowids)]
        sides = zip((entry.old, entry.new), entry.rowids, strict=True)
        images = [_image(store, row, rowid, names) for row, rowid in sides]
        texts = [path, entry.table.schema, entry.table.name, json.dumps(names), *images]
        written_at = now - (len(entries) - number) / 1e6
        rows.append(f"({', '.join(map(store.text, texts + [''] * has_token))}, {written_at!r})")
    columns = f"{ENTRY_COLUMNS}, {'token, ' * has_token}written_at"
    for start in range(0, len(rows), _ROWS_IN_A_STATEMENT):
        values = ", ".join(rows[start : start + _ROWS_IN_A_STATEMENT])
        store.execute(f"insert into {store.entries_table} ({columns}) values {values}")


def _image(store: Store, row: Row | None, rowid: Cell, names: list[str]) -> str | None:
    return None if row is None else store.joined({**row, ROWID: rowid}[name] for name in names)


class KeptAfterRollback(NamedTuple):
    """What must outlast the rollback of an attempt's rows."""

    inner: list[Any]
    """The notes, tasks and runs inside it."""
    last_keys: list[Any]
    """SQLite's `AUTOINCREMENT` counters, so that no other row gets a key that it has drawn."""

    @classmethod
    def read(cls, store: Store, path: str) -> Self:
        inner = store.query(
            f"select {', '.join(_ATTEMPT_COLUMNS)} from {store.attempts_table}"
            f" where {store.under(path)} and (scope <> {store.text(path)} or kind not like 'task%')"
        )
        return cls(inner, store.drawn_keys())

    def write(self, store: Store) -> None:
        table = store.attempts_table
        for *texts, changed_at in self.inner:
            store.execute(f"delete from {table} where name = {store.text(texts[0])}")
            store.execute(
                f"insert into {table} ({', '.join(_ATTEMPT_COLUMNS)})"
                f" values ({', '.join(map(store.text, texts))}, {float(changed_at)!r})"
            )
        for name, key in self.last_keys:
            own = f"name = {store.text(name)}"
            if not store.execute(f"update sqlite_sequence set seq = max(seq, {key}) where {own}"):
                store.execute(f"insert into sqlite_sequence values ({store.text(name)}, {key})")
