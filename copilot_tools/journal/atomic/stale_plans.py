"""A plan holds only for rows that are as they were, apart from counters and what is ignored."""

from collections.abc import Iterator, Sequence

from ...verify.plans.clocks import is_time
from ...verify.spec import Spec
from ..conflicts import CHANGED, DELETED, Conflict, Conflicted
from ..net import net
from ..rows import Cell, Entry, Row, by_table
from ..store import Store


def on_present_rows(
    store: Store, entries: Sequence[Entry], spec: Spec, *, locks: bool = True
) -> list[Entry]:
    """The entries, starting from the ignored values as they are now.

    It raises `Conflicted` if any other value has moved in a row that they update or delete.
    """
    conflicts = []
    moved: dict[object, dict[str, Cell]] = {}
    for change, now in _with_present_rows(store, entries, locks):
        table = change.table
        was = change.old or {}
        for column in was:
            if now[column] == was[column] or column in table.generated or column in table.counters:
                continue
            if not spec.hides((*store.path_of(table, was), column)):
                conflicts.append(Conflict(table, was, CHANGED, column))
            elif not _would_lose_a_write(store, change, column):
                moved.setdefault(table.identity(was), {})[column] = now[column]
    if conflicts:
        raise Conflicted(store, conflicts)
    return [_with_moved(entry, moved.get(entry.table.identity(entry.row))) for entry in entries]


def _would_lose_a_write(store: Store, change: Entry, column: str) -> bool:
    """The plan's value may be worked out from the old one, unless it is a time.

    Such a column is left for the redo to refuse, which knows if a trigger sets it anyway.
    """
    if change.new is None or column not in change.changed():
        return False
    (values,) = store.values(change.table, [change.new])
    return not is_time(values[column])


def _with_present_rows(
    store: Store, entries: Sequence[Entry], locks: bool
) -> Iterator[tuple[Entry, Row]]:
    """They are locked in one order, so that two plans wait for each other and do not deadlock."""
    tables = by_table(change for change in net(entries) if change.old and change.table.key)
    for table in sorted(tables, key=lambda table: table.label):
        changes = {table.key_of(change.row): change for change in tables[table]}
        suffix = store.locking_in(table) if locks else ""
        present = store.rows_with_keys(table, sorted(changes, key=ascii), suffix)
        for key, change in changes.items():
            if key not in present:
                raise Conflicted(store, [Conflict(table, change.row, DELETED)])
            yield change, present[key]


def _with_moved(entry: Entry, cells: dict[str, Cell] | None) -> Entry:
    """`cells` loses the columns that this entry writes, since later entries start from those."""
    if not cells or entry.old is None:
        return entry
    old = {**entry.old, **cells}
    for column in entry.changed():
        cells.pop(column, None)
    return entry._replace(old=old, new=entry.new and {**entry.new, **cells})
