"""A plan holds only for rows that are as they were, apart from counters and what is ignored."""

from collections.abc import Iterator, Sequence

from ...verify.spec import Spec
from ..conflicts import CHANGED, Conflict, Conflicted
from ..net import net
from ..rows import Cell, Entry, Row, Table, by_table
from ..store import Store


def on_present_rows(store: Store, entries: Sequence[Entry], spec: Spec) -> list[Entry]:
    """The entries, starting from the ignored values as they are now. It locks their rows.

    It raises `Conflicted` if any other value has moved in a row that they update or delete.
    """
    conflicts = []
    moved: dict[object, dict[str, Cell]] = {}
    for table, was, now in _rows_then_and_now(store, entries):
        for column in was:
            if now[column] == was[column] or column in table.generated:
                continue
            if column in table.counters:
                continue
            if spec.hides((*store.path_of(table, was), column)):
                moved.setdefault(table.identity(was), {})[column] = now[column]
            else:
                conflicts.append(Conflict(table, was, CHANGED, column))
    if conflicts:
        raise Conflicted(store, conflicts)
    return [_with_moved(entry, moved.get(entry.table.identity(entry.row))) for entry in entries]


def _rows_then_and_now(store: Store, entries: Sequence[Entry]) -> Iterator[tuple[Table, Row, Row]]:
    """They are locked in one order, so that two plans wait for each other and do not deadlock."""
    tables = by_table(change for change in net(entries) if change.old and change.table.key)
    for table in sorted(tables, key=lambda table: table.label):
        rows = {table.key_of(change.row): change.old or {} for change in tables[table]}
        present = store.rows_with_keys(table, sorted(rows, key=ascii), store.locking_in(table))
        for key, was in rows.items():
            if key not in present:
                raise Conflicted(store, [Conflict(table, was, "was deleted by someone else")])
            yield table, was, present[key]


def _with_moved(entry: Entry, cells: dict[str, Cell] | None) -> Entry:
    """`cells` loses the columns that this entry writes, since later entries start from those."""
    if not cells or entry.old is None:
        return entry
    old = {**entry.old, **cells}
    for column in entry.changed():
        cells.pop(column, None)
    return entry._replace(old=old, new=entry.new and {**entry.new, **cells})
