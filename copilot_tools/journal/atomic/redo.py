"""Write an attempt's rows again, by undoing the entries that would take them back."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from ..capture.recorder import Recorder
from ..conflicts import Conflict
from ..database import is_refusal
from ..errors import UndoConflict
from ..rows import Entry, Row, by_table
from ..store import Store
from ..undo import Undo


def redo(
    store: Store, recorder: Recorder, entries: Sequence[Entry], targets: Collection[str]
) -> list[Entry]:
    """Give the entries as they have now been made, or raise `UndoConflict`.

    `targets` are the names of the tables that the tools' own statements wrote to. If the exact
    images cannot be had in the others, such as an audit table that only takes inserts, the rows
    that triggers make there this time stand in their place.
    """
    store.execute("savepoint redo")
    try:
        return _Redo(store, recorder, entries, targets).written()
    except (UndoConflict, DBAPIError) as error:
        is_refused = isinstance(error, UndoConflict) or is_refusal(error)
        direct = [entry for entry in entries if entry.table.name.lower() in targets]
        if not is_refused or len(direct) == len(entries) or not store.in_transaction():
            raise
        store.execute("rollback to redo")
        with suppress(UndoConflict):
            lenient = _RedoOfTargets(store, recorder, direct, targets)
            if written := _in_place_of(entries, [*lenient.written(), *lenient.by_triggers]):
                return written
        raise


class _Redo(Undo):
    """It goes step by step and under the writer's role, so that triggers see what they saw."""

    def __init__(
        self, store: Store, recorder: Recorder, entries: Sequence[Entry], targets: Collection[str]
    ) -> None:
        super().__init__(store, recorder, [entry.inverted() for entry in reversed(entries)])
        self._targets = targets

    def _is_direct(self, entry: Entry) -> bool:
        return entry.table.name.lower() in self._targets

    def _revert_first(self, children: dict[int, list[Entry]]) -> None:
        self._retrace([entry for entry in self.entries if self._is_direct(entry)])

    def _dependants(self) -> tuple[dict[int, list[Entry]], list[Conflict]]:
        children, strangers = super()._dependants()
        return children, [row for row in strangers if not self._store.catalog.excludes(row.table)]

    def _role_for(self, change: Entry) -> Row:
        role = self._settings_for(change).get("role")
        return {"role": role} if role and self._is_direct(change) else {}

    def written(self) -> list[Entry]:
        """Run it, and give the entries with the clocks that triggers have set anew."""
        self.run()
        store = self._store
        stamps = {name: columns for name, columns in self._stamps.items() if columns}
        written = []
        for inverted in self.entries:
            entry = inverted.inverted()
            table = entry.table
            if entry.new and (columns := stamps.pop(table.identity(entry.new), None)):
                (present,) = store.rows(table, store.locate(table, entry.new))
                entry = entry._replace(new={**entry.new, **{c: present[c] for c in columns}})
            written.append(entry)
        return written[::-1]


class _RedoOfTargets(_Redo):
    by_triggers: list[Entry]

    def _recorded(self) -> list[Entry]:
        recorded = super()._recorded()
        self.by_triggers = [entry for entry in recorded if not self._is_direct(entry)]
        return [entry for entry in recorded if self._is_direct(entry)]


def _in_place_of(held: Sequence[Entry], made: list[Entry]) -> list[Entry] | None:
    """The entries that were made, in the order of the held ones, if they do the same things."""
    by_tables = {table: iter(entries) for table, entries in by_table(made).items()}
    found = [next(by_tables.get(entry.table, iter(())), None) for entry in held]
    written = [entry for entry in found if entry]
    if not len(written) == len(held) == len(made):
        return None
    return written if list(map(_action, held)) == list(map(_action, written)) else None


def _action(entry: Entry) -> object:
    if entry.old and entry.new:
        return entry.table.key_of(entry.old), entry.changed()
    return entry.old
