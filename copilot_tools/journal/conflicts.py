"""Find the rows that someone has changed since a scope wrote them, and name them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._text import plural, printable
from ..verify.diff.paths import Path, show_path
from .errors import UndoConflict
from .rows import Entry, Row, Table, by_table
from .store import NOWHERE, Store

_MOST_NAMED = 10
CHANGED = "was changed by someone else"
DELETED = "was deleted by someone else"
REFUSED = "cannot be put back"
_KEY_TAKEN = "was inserted again by someone else"


class Conflict(NamedTuple):
    """A row, or one of its values, that is in the way."""

    table: Table
    row: Row
    cause: str
    column: str | None = None


class Conflicted(UndoConflict):
    """An `UndoConflict` that still knows its rows, so that it can be told who wrote them."""

    def __init__(self, store: Store, conflicts: Sequence[Conflict]) -> None:
        causes: dict[Path, str] = {}
        for table, row, cause, column in conflicts[:1000]:
            path = store.path_of(table, row)
            causes.setdefault((*path, column) if column and table.key else path, cause)
        lines = [printable(f"  {show_path(path)} {cause}") for path, cause in causes.items()]
        more = [f"  … and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)
        head = f"Nothing was undone, because of {plural(len(lines), 'conflict')}:"
        super().__init__("\n".join([head, *lines[:_MOST_NAMED], *more]), list(causes))
        self.conflicts = conflicts
        self.causes = "\n".join([*lines[:_MOST_NAMED], *more])
        self.is_about_new_keys = all(conflict.cause == _KEY_TAKEN for conflict in conflicts)
        self.is_refusal = any(conflict.cause.startswith(REFUSED) for conflict in conflicts)
        """Whether the schema is in the way, and not someone's write."""


def overwritten(store: Store, changes: Sequence[Entry]) -> Iterator[Conflict]:
    """The rows and values that are no longer as `changes` left them."""
    for table, own in by_table(changes).items():
        if not table.key:
            rows = [change.new for change in own if change.new]
            places = store.locate_all(table, rows) if rows else []
            gone = (row for row, place in zip(rows, places, strict=True) if place == NOWHERE)
            yield from (Conflict(table, row, f"has a row that {CHANGED}") for row in gone)
            continue
        keys = sorted(table.key_of(change.row) for change in own)
        present = store.rows_with_keys(table, keys, store.locking_in(table))
        for change in own:
            now = present.get(table.key_of(change.row))
            if change.new is None and now is not None:
                yield Conflict(table, now, _KEY_TAKEN)
            elif change.new is not None and now is None:
                yield Conflict(table, change.new, DELETED)
            else:
                for column in dict.fromkeys([*change.changed(), *change.contested]):
                    moved = now is not None and now[column] != change.row[column]
                    if (moved or column in change.contested) and column not in table.generated:
                        yield Conflict(table, change.row, CHANGED, column)
