"""Turn a scope's entries into states that can be compared, and find what casts doubt on them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..verify.diff.differ import Differ
from ..verify.diff.paths import Path, show_path
from ..verify.diff.values import ABSENT, Bag
from ..verify.expect.changes import Change, with_key
from ..verify.plans.signatures import fingerprint
from ..verify.spec import Spec
from ..verify.worlds.recording import Doubt, Observation
from . import attempts
from .capture.scopes import APPROVED
from .goals import Goals, value_at
from .net import net
from .rows import Entry, Row, Table, by_table
from .store import Store
from .unchecked import Writes, other_tasks, writes_to

# A transaction that is committed after an attempt began may have written this long before.
_LONGEST_TRANSACTION = 600
_NOT_JOURNALLED = (
    "{} changed in the database, but not in the journal. Either a tool wrote through some other "
    "connection, or someone else changed it. Such a write cannot be checked or undone. Tools must "
    "use the journal's engine or journal.connect()."
)


class Written(NamedTuple):
    """A net entry as values. A side on which the row does not exist is `ABSENT`."""

    key: Any
    before: Any
    after: Any
    columns: list[str]

    def touches(self, path: Path) -> bool:
        """Whether it changed anything at `path`, which is in its table."""
        return len(path) == 1 or (path[1] == self.key and set(path[2:]) <= set(self.columns))


def as_values(store: Store, table: Table, entries: Sequence[Entry]) -> Iterator[Written]:
    rows = iter(store.values(table, [row for e in entries for row in (e.old, e.new) if row]))
    for number, entry in enumerate(entries):
        before, after = (next(rows) if row else ABSENT for row in (entry.old, entry.new))
        name = table.name_in_snapshot(after if entry.new else before, number)  # type: ignore[arg-type]
        columns = entry.changed()
        if entry.old and entry.new:
            _tell_nulls_apart(columns, (entry.old, before), (entry.new, after))
        yield Written(name, before, after, columns)


def _tell_nulls_apart(columns: list[str], *sides: tuple[Row, Any]) -> None:
    """SQL's NULL and JSON's null are both `None`. Where one became the other, JSON's is text."""
    for column in columns:
        if all(values[column] is None for _, values in sides):
            for cells, values in sides:
                values[column] = cells[column]


def changes_of(store: Store, entries: Sequence[Entry]) -> Iterator[Change]:
    """What the entries come to, as a comparison of two snapshots would give it."""
    differ = Differ(Spec())
    for table, own in by_table(net(entries)).items():
        written = list(as_values(store, table, own))
        for key, before, after, columns in written if table.key else _without_twins(written):
            if before is ABSENT or after is ABSENT:
                op: Any = "insert" if before is ABSENT else "delete"
                yield Change((table.label, key), op, before, after)
                continue
            for column in columns:
                if not differ.matches(before[column], after[column]):
                    yield Change(
                        (table.label, key, column), "update", before[column], after[column]
                    )


def _without_twins(written: list[Written]) -> Iterator[Written]:
    """Leave out rows that went and came back as equal values, such as NULL and JSON's null."""
    went = Counter(ascii(row.before) for row in written if row.after is ABSENT)
    twins = went & Counter(ascii(row.after) for row in written if row.before is ABSENT)
    left = {True: twins.copy(), False: twins.copy()}
    for row in written:
        is_insert = row.before is ABSENT
        left[is_insert][shown := ascii(row.after if is_insert else row.before)] -= 1
        if left[is_insert][shown] < 0:
            yield row


class Evidence:
    """What one read of the database shows about one attempt or run."""

    def __init__(
        self, store: Store, attempt: attempts.Attempt, spec: Spec, goals: Sequence[Any]
    ) -> None:
        self._store = store
        self._attempt = attempt
        self._spec = spec
        self._goals = Goals(store, spec, goals)
        written = list(store.entries_with_scopes(store.under(attempt.scope)))
        self._entries = by_table(net(entry for _, entry in written))
        self._approved = by_table(e for path, w in written if APPROVED in path for e in w.by_key())
        self._own = {t: list(as_values(store, t, own)) for t, own in self._entries.items()}
        self._named = self._goals.read()
        self._present = {t.label: store.keyed(t, rows) for t, rows in self._named.items()}
        self._recent_entries: dict[bool, Mapping[Table, list[Entry]]] = {}

    def observation(self) -> Observation:
        doubts = [*self._doubts_about_values(), *self._doubts_about_new_records()]
        approved = {
            (table.label, row.key) if table.key else (table.label,)
            for table, entries in self._approved.items()
            for row in as_values(self._store, table, entries)
        }
        before = self._state("before")
        return Observation(before, self._state("after"), doubts, self._unread(), approved)

    def _unread(self) -> list[Path]:
        """Only the report of a run needs these, to warn of a pattern that matches nothing."""
        if self._attempt.kind != "run" or not (self._spec.ignored or self._spec.redacted):
            return []
        tables = self._store.catalog.included().values()
        unread: list[Path] = [(t.label, *rest) for t in tables for rest in [(), ("*",)]]
        return unread + [(t.label, "*", column) for t in tables for column in t.types]

    def _state(self, side: str) -> dict[str, Any]:
        """The named and the written rows. Both sides hold the same in all that we did not write."""
        state: dict[str, Any] = {}
        for table in {**dict.fromkeys(self._goals.tables.values()), **self._own}:
            rows = dict(self._present.get(table.label, {}))
            own = self._own.get(table, [])
            if not table.key:
                state[table.label] = _keyless(list(rows.values()), own, side, bool(rows))
                continue
            for written in own:
                row = getattr(written, side)
                now = rows.pop(written.key, None)
                if now and written.before is not ABSENT and written.after is not ABSENT:
                    row = now | {column: row[column] for column in written.columns}
                if row is not ABSENT:
                    rows[written.key] = row
            state[table.label] = rows
        return state

    def _doubts_about_values(self) -> Iterator[Doubt]:
        baseline = self._attempt.baseline["values"]
        own = {(t.label, w.key): w for t, written in self._own.items() for w in written}
        for path in self._goals.paths:
            table = self._goals.tables[path[0]]
            now = value_at(self._present, path)
            mine = (
                own.get(path[:2]) if len(path) > 1 else next(iter(self._own.get(table, ())), None)
            )
            mine = mine if mine and mine.touches(path) else None
            found = _part(mine.before, path) if mine else now
            for name, theirs in self._unchecked.get(path[:2], ()):
                if theirs.touches(path) and (
                    len(path) < 3 or _same(_part(theirs.after, path), found)
                ):
                    reason = (
                        f"Another task has written to {show_path(path)}, and that write has not "
                        f"passed a check. Let its run finish, or call journal.undo({name!r})."
                    )
                    yield Doubt(path, reason, name)
                    break
            else:
                moved = baseline.get(fingerprint(path), fingerprint(now)) != fingerprint(now)
                if moved and not mine and not self._is_explained(table, path, now):
                    yield Doubt(path, _NOT_JOURNALLED.format(show_path(path)))

    @cached_property
    def _unchecked(self) -> dict[Path, list[tuple[str, Written]]]:
        """What other tasks, which may yet be undone, wrote to the named tables."""
        store = self._store
        found = dict[Path, list[tuple[str, Written]]]()
        others = other_tasks(store, self._attempt.scope)
        for table in (self._goals.tables[label] for label in self._goals.with_paths):
            for other, writes in writes_to(table, store, others):
                for written in as_values(store, table, self._about_named(table, writes)):
                    for path in ((table.label,), (table.label, written.key)):
                        found.setdefault(path, []).append((other.name, written))
        return found

    def _about_named(self, table: Table, writes: Writes) -> list[Entry]:
        """Another task's entries for the named rows. It may have written very many more."""
        if (table.label,) in self._goals.paths:
            return [entry for entries in writes.values() for entry in entries]
        rows = [*self._named.get(table, ()), *(e.row for e in self._entries.get(table, ()))]
        keys = set(map(table.key_of, rows))
        named = {path[1] for path in self._goals.paths if path[0] == table.label}
        if not named <= self._present.get(table.label, {}).keys():  # it may have deleted them
            keys |= {key for key, entries in writes.items() if entries[-1].new is None}
        return [entry for key in keys for entry in writes.get(key, ())]

    def _among_named(self, table: Table, entries: Sequence[Entry]) -> list[Entry]:
        """Those of others' entries that could bear on a named path. Reading values is slow."""
        if (table.label,) in self._goals.paths:
            return list(entries)
        if table.label not in self._goals.with_paths:
            return []
        rows = [*self._named.get(table, ()), *(e.row for e in self._entries.get(table, ()))]
        keys = set(map(table.key_of, rows))
        return [e for e in entries if not (e.old and e.new) or table.key_of(e.row) in keys]

    def _recent(self, table: Table, *, undone: bool) -> list[Entry]:
        """Entries of any scope that were committed, or undone, since this attempt began."""
        if undone not in self._recent_entries:
            began = self._attempt.baseline["began"]
            since = f"written_at >= {began - _LONGEST_TRANSACTION}"
            condition = f"undone_at >= {began}" if undone else since
            found = self._store.entries_with_scopes(condition, undone=undone, strict=False)
            self._recent_entries[undone] = by_table(entry for _, entry in found)
        return self._recent_entries[undone].get(table, [])

    def _is_explained(self, table: Table, path: Path, now: Any) -> bool:
        """Whether another scope's write, or the undoing of one, left this value."""
        for undone in (False, True):
            parts = [
                part for entry in self._recent(table, undone=undone) for part in entry.by_key()
            ]
            for written in as_values(self._store, table, self._among_named(table, parts)):
                left = written.before if undone else written.after
                if written.touches(path) and (len(path) < 3 or _same(_part(left, path), now)):
                    return True
        return False

    def _doubts_about_new_records(self) -> Iterator[Doubt]:
        differ = Differ(self._spec)
        for table, records in self._goals.records.items():
            free = {w.key: w.after for w in self._own.get(table, ()) if w.before is ABSENT}

            def first_match(record: Any, rows: Mapping[Any, Any], table: Table = table) -> Any:
                fits = (
                    key
                    for key, row in rows.items()
                    if differ.matches(
                        with_key(record, key, row) if table.key else record, row, (table.label, key)
                    )
                )
                return next(fits, ABSENT)

            for record in records if table.label in self._attempt.baseline["marks"] else ():
                if (key := first_match(record, free)) is not ABSENT:
                    del free[key]
                elif (key := first_match(record, self._strangers(table, record))) is not ABSENT:
                    path = (table.label, key) if table.key else (table.label,)
                    yield Doubt(path, _NOT_JOURNALLED.format(show_path(path)))
                    break

    def _strangers(self, table: Table, record: Any) -> dict[Any, Any]:
        """New rows that may be `record`, and that no scope has written."""
        store = self._store
        fields = record.items() if isinstance(record, dict) else ()
        cells = {
            column: cell
            for column, value in fields
            if column in table.types and type(value) in (int, str)
            if not self._spec.ignoring((table.label, "<new>", column))
            if (cell := store.cell(value, table.types[column]))
        }
        # A key that was chosen by hand can sort before the rows that were there already.
        is_keyed = bool(table.key) and cells.keys() >= set(table.key)
        since = store.written_since(
            table, 0 if is_keyed else self._attempt.baseline["marks"][table.label]
        )
        rows = store.rows(table, f"{store.equals(cells)} and {since}")
        recent = self._recent(table, undone=False) if rows else ()
        known = {table.identity(entry.new) for entry in recent if entry.new}
        return store.keyed(table, [row for row in rows if table.identity(row) not in known])


def _part(row: Any, path: Path) -> Any:
    return row.get(path[2], ABSENT) if len(path) > 2 and row is not ABSENT else row


def _same(one: Any, other: Any) -> bool:
    return fingerprint(one) == fingerprint(other)


def _keyless(present: list[Any], own: Sequence[Written], side: str, is_whole: bool) -> Bag:
    rows = [getattr(written, side) for written in own if getattr(written, side) is not ABSENT]
    for written in own if is_whole else ():
        if written.after in present:
            present.remove(written.after)
    return Bag([*present, *rows])
