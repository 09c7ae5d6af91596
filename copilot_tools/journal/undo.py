"""Undo a scope's writes, in one transaction.

The user's foreign keys and triggers stay in force, so undoing one row can change others. The undo
is therefore recorded like any scope, and goes on in rounds until both together come to nothing.

What triggers wrote is undone once. A trigger, a constraint or a missing grant that forbids the undo
is a conflict, so undoing an insert needs the right to delete. In PostgreSQL, triggers run under the
`search_path`, the time zone and the custom settings that the writer had set.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any
from uuid import uuid4

from sqlalchemy.exc import DBAPIError

from ..verify.diff.paths import show_path
from ..verify.worlds.tables import quote
from . import attempts
from .capture.recorder import Recorder
from .capture.scopes import Scope
from .conflicts import REFUSED, Conflict, Conflicted, overwritten
from .counters import ending_at
from .database import is_refusal
from .errors import UndoConflict
from .net import net
from .rows import Cell, Entry, ForeignKey, Row, Table, by_table
from .store import Store, TableChanged

_MOST_ROUNDS = 10


def undo_entries(
    store: Store,
    recorder: Recorder,
    condition: str,
    *,
    fences: bool = True,
    was_stuck: bool = False,
) -> None:
    """Undo all that meets an SQL condition on `scope`. If it `fences`, its attempts end too."""
    if fences:
        was_stuck = was_stuck or attempts.any_is_stuck(store, condition)
        attempts.set_state(store, condition, "undone")
    try:
        entries = store.entries(condition)
    except TableChanged as error:
        raise UndoConflict(f"Nothing was undone. {error}") from None
    if entries:
        undo = Undo(store, recorder, entries)
        if was_stuck:
            undo.skip_what_is_put_right()
        undo.run()
        store.execute(
            f"update {store.entries_table} set undone_at = {store.now}"
            f" where {condition} and undone_at is null"
        )


class Undo:
    """Undoes `entries`, or raises `UndoConflict`. The caller then rolls back."""

    def __init__(self, store: Store, recorder: Recorder, entries: Sequence[Entry]) -> None:
        self._store = store
        self._recorder = recorder
        self.entries = _on_present_counters(store, entries)
        """The entries, with their counters as they would be if the entries had been made last."""
        self._changes = net(self.entries)
        self._settings = {e.table.identity(row): e.settings for e in entries for row in _rows(e)}
        self._rowids: defaultdict[Any, list[Cell]] = defaultdict(list)
        """For each row that was there before, its rowid. Rows with no key may be alike."""
        for entry in (entry for entry in entries if entry.old and entry.rowids[0]):
            self._rowids[entry.table.identity(entry.old or {})].append(entry.rowids[0])
        self._scope = Scope(f"/#undo-{uuid4().hex}/", frozenset(store.exclude))
        self._stamps: defaultdict[tuple[Table, tuple[Cell, ...]], set[str]] = defaultdict(set)
        """The columns of each row that its own triggers insist on setting, such as a clock."""
        self._errors: dict[tuple[Table, tuple[Cell, ...]], str] = {}

    def skip_what_is_put_right(self) -> None:
        """Leave out the values that a person has put back by hand, after a conflict."""
        left = []
        for table, own in by_table(self._changes).items():
            keys = [table.key_of(change.row) for change in own]
            present = self._store.rows_with_keys(table, keys) if table.key else {}
            rests = (_still_to_undo(c, present.get(k)) for c, k in zip(own, keys, strict=True))
            left += [rest for rest in rests if rest.old != rest.new] if table.key else own
        if left != self._changes:
            self.entries = self._changes = left

    def run(self) -> None:
        store = self._store
        changes = self._changes
        conflicts = list(overwritten(store, changes))
        # A value that a trigger sets on every write is no conflict. Only trying can show that.
        updated = {c.table.identity(c.row) for c in changes if c.old and c.new}
        doubted = [c for c in conflicts if c.column and c.table.identity(c.row) in updated]
        children, strangers = self._dependants()
        if strangers or len(doubted) < len(conflicts):
            raise Conflicted(store, [*conflicts, *strangers])
        self._recorder.follow_the_schema()
        self._recorder.mark(self._scope)
        store.execute("savepoint whole")
        store.defer_constraints()
        self._revert_first(children)
        left = self._finish()
        conflicts = [c for c in doubted if c.column not in self._stamps[c.table.identity(c.row)]]
        if conflicts := conflicts or [self._refusal(change) for change in left]:
            raise Conflicted(store, conflicts)
        store.execute(f"delete from {store.entries_table} where {store.under(self._scope.path)}")
        store.execute("release whole")
        self._recorder.mark(None)

    def _revert_first(self, children: dict[int, list[Entry]]) -> None:
        if self._revert_all(self._changes[::-1], children):
            # Swapped unique values, a changed key or a cycle: retrace each step instead.
            self._store.execute("rollback to whole")
            self._store.defer_constraints()
            self._retrace(self.entries)

    def _dependants(self) -> tuple[dict[int, list[Entry]], list[Conflict]]:
        """For each change, ours that must be undone before it. Also others' rows that need it."""
        store = self._store
        tables = by_table(self._changes)
        ours = {c.table.identity(c.new): c for c in self._changes if c.new}
        children: dict[int, list[Entry]] = defaultdict(list)
        strangers = []
        for table, changes in tables.items():
            for key in store.foreign_keys_to(table):
                for change, wanted in _losing_their_values(changes, key):
                    for row in store.rows(key.child, store.equals(wanted)):
                        child = ours.get(key.child.identity(row))
                        if child is None or not set(child.changed()) & set(key.columns):
                            cause = f"refers to {show_path(store.path_of(table, change.row))}"
                            strangers.append(Conflict(key.child, row, cause))
                        elif child is not change:
                            children[id(change)].append(child)
        return children, strangers

    def _revert_all(self, changes: list[Entry], children: dict[int, list[Entry]]) -> list[Entry]:
        """Revert in whatever order the constraints allow, and give what could not be."""
        places: dict[int, str] = {}
        for table, own in by_table(c for c in changes if not c.table.key and not c.old).items():
            found = self._store.locate_all(table, [change.row for change in own])
            places |= zip(map(id, own), found, strict=True)
        while changes:
            waiting = {id(change) for change in changes}
            for change in changes:
                is_free = not any(id(child) in waiting for child in children.get(id(change), ()))
                if is_free and self._revert(change, places.get(id(change))):
                    waiting.remove(id(change))
            if len(waiting) == len(changes):
                break
            # Turned round, since a chain that is in the wrong order would take a pass for each row.
            changes = [change for change in reversed(changes) if id(change) in waiting]
        return changes

    def _retrace(self, entries: Sequence[Entry]) -> None:
        blocked: list[Entry] = []
        for entry in reversed(entries):
            blocked = self._revert_all(blocked, {}) if self._revert(entry) else [*blocked, entry]

    def _finish(self) -> list[Entry]:
        """Take back what triggers and cascades did during the undo, and give what is left."""
        for _ in range(_MOST_ROUNDS):
            if not (left := self._left()):
                self._store.check_constraints()
                if not (left := self._left()):
                    break
            if len(self._revert_all(left, {})) == len(left) and not self._break_cycles(left):
                break
        return left

    def _break_cycles(self, stuck: list[Entry]) -> bool:
        """Rows that refer to each other come and go without those references, for one round."""
        keys = [key for table in by_table(stuck) for key in self._store.foreign_keys_to(table)]
        has_moved = False
        for table, old, new, *_ in (change for change in stuck if not (change.old and change.new)):
            own = [key.columns for key in keys if key.child == table]
            row = old or new or {}
            for columns in ([column for each in own for column in each], *own):
                loose = {**row, **dict.fromkeys(columns)}
                if loose != row and self._revert(Entry(table, loose, new)):
                    has_moved = True
                    break
        return has_moved

    def _left(self) -> list[Entry]:
        both = [*self._changes, *self._recorded()]
        return [change for change in net(both) if self._settable(change)]

    def _recorded(self) -> list[Entry]:
        """What this undo has written so far, with its triggers and cascades."""
        return self._store.entries(self._store.under(self._scope.path))

    def _settable(self, change: Entry) -> list[str]:
        stamps = (
            self._stamps[change.table.identity(change.row)] if change.old and change.new else ()
        )
        return [c for c in change.changed() if c not in change.table.generated and c not in stamps]

    def _revert(self, change: Entry, place: str | None = None) -> bool:
        if not self._settable(change):
            return True
        settings = {name: v for name, v in self._settings_for(change).items() if name != "role"}
        with self._store.with_settings(settings):
            return self._write_back(change, place)

    def _settings_for(self, change: Entry) -> Mapping[str, str]:
        return change.settings or self._settings.get(change.table.identity(change.row), {})

    def _role_for(self, change: Entry) -> Row:
        """An undo keeps the engine's own, since the writer's may lack the opposite right."""
        return {}

    def _rowid(self, table: Table, row: Row) -> Row:
        rowids = self._rowids.get(table.identity(row), [])
        free = (self._store.free_rowid(table, r) for r in (rowids[:1] if table.key else rowids))
        return next(filter(None, free), {})

    def _write_back(self, change: Entry, place: str | None) -> bool:
        store = self._store
        table, old, new, *_ = change
        values = {column: old[column] for column in self._settable(change)} if old else {}
        stored = {**values, **self._rowid(table, old)} if old else {}
        if new is None:
            names = map(quote, stored)
            literals = map(store.literal, stored.values())
            sql = store.insert(table, ", ".join(names), ", ".join(literals))
        elif old is None:
            sql = f"delete from {store.source(table)} where {place or store.locate(table, new)}"
        else:
            sql = self._update(table, new, stored)
        was = self._present(table, new) if old and new else None
        store.execute("savepoint one")
        has_run = self._runs(sql, change)
        if not has_run:
            store.execute("rollback to one")
        store.execute("release one")
        if has_run and was and (now := self._present(table, wanted := {**was, **values})):
            stamps = self._stamps[table.identity(now)]
            for column in now.keys() - stamps - set(table.generated):
                if now[column] != wanted[column] and self._is_stamp(change, now, column, wanted):
                    stamps.add(column)
        return has_run

    def _update(self, table: Table, row: Row, values: Row) -> str:
        store = self._store
        pairs = ", ".join(f"{quote(name)} = {store.literal(cell)}" for name, cell in values.items())
        return f"update {store.source(table)} set {pairs} where {store.locate(table, row)}"

    def _runs(self, sql: str, change: Entry) -> bool:
        try:
            with self._store.with_settings(self._role_for(change)):
                self._store.execute(sql)
        except DBAPIError as error:
            if not is_refusal(error):
                raise
            self._errors[change.table.identity(change.row)] = str(error.orig).partition("\n")[0]
            if not self._store.in_transaction():
                raise Conflicted(self._store, [self._refusal(change)]) from None
            return False
        return True

    def _present(self, table: Table, row: Row) -> Row | None:
        found = self._store.rows(table, self._store.locate(table, row)) if table.key else []
        return found[0] if found else None

    def _is_stamp(self, change: Entry, row: Row, column: str, wanted: Row) -> bool:
        """Whether a trigger sets this column on every update, whatever is written to it.

        One that forbids a value, alters it, or sets it only on some condition, is no stamp.
        """
        store = self._store
        table = change.table
        other = next((c for c in row if c not in (column, *table.key, *table.generated)), column)
        seen = [row]
        store.execute("savepoint probe")
        # The value that is wanted, and then a write to another column that changes nothing.
        for name in (column, other):
            cell = wanted[column] if len(seen) == 1 else seen[-1][name]
            if not self._runs(self._update(table, row, {name: cell}), change):
                break
            seen.append(self._present(table, row) or row)
        store.execute("rollback to probe")
        store.execute("release probe")
        if len(seen) < 3 or seen[1][column] == wanted[column]:
            return False
        written, after, again = (
            values[column] for values in store.values(table, [wanted, *seen[1:]])
        )
        if _is_the_time(after):
            return True
        if all(isinstance(value, int | float | Decimal) for value in (written, after, again)):
            adds_to_it = after - written == again - after != 1
            return bool(again != after and not adds_to_it)
        return bool(again != after and other != column)

    def _refusal(self, change: Entry) -> Conflict:
        error = self._errors.get(
            change.table.identity(change.row), "a trigger or an ON CONFLICT clause is in the way"
        )
        return Conflict(change.table, change.row, f"{REFUSED}: {error}")


def _rows(entry: Entry) -> list[Row]:
    return [row for row in (entry.old, entry.new) if row]


def _on_present_counters(store: Store, entries: Sequence[Entry]) -> list[Entry]:
    present: dict[object, Row] = {}
    for table, own in by_table(e for e in entries if e.table.counters and e.old and e.new).items():
        keys = sorted({table.key_of(entry.row) for entry in own})
        rows = store.rows_with_keys(table, keys, store.locking_in(table)).values()
        present |= {table.identity(row): row for row in rows}
    return ending_at(entries, present) if present else list(entries)


def _still_to_undo(change: Entry, now: Row | None) -> Entry:
    """The change without what is back as it was before."""
    if change.old is None:
        return change if now else change._replace(new=None)
    if now is None:
        return change
    is_back = {column: now[column] == change.old[column] for column in change.changed()}
    if change.new is None:
        return change._replace(new=change.old) if all(is_back.values()) else change
    back = {column: change.old[column] for column in is_back if is_back[column]}
    return change._replace(new={**change.new, **back}, contested=change.contested - back.keys())


def _losing_their_values(changes: list[Entry], key: ForeignKey) -> Iterator[tuple[Entry, Row]]:
    """Each change whose undoing takes away values that `key` refers to, with the child's values."""

    def values(row: Row) -> tuple[Cell, ...]:
        return tuple(row.get(column) for column in key.parent_columns)

    returning = {values(change.old) for change in changes if change.old}
    for change in changes:
        if change.new and None not in values(change.new) and values(change.new) not in returning:
            yield change, dict(zip(key.columns, values(change.new), strict=True))


def _is_the_time(value: Any) -> bool:
    """A coarse clock gives the same stamp twice, which must not be taken for a refusal."""
    if isinstance(value, int | float):
        return abs(value - time.time()) < 60
    days = {time.strftime("%Y-%m-%d", time.gmtime(time.time() + n * 43200)) for n in (-1, 0, 1)}
    return bool(re.match("|".join(days), str(value)))
