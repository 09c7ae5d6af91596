"""Read only the part of a database that some `changes` name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import SetupError
from ..verify.diff.details import SCHEMA
from ..verify.diff.paths import Path
from ..verify.diff.values import ABSENT, opened
from ..verify.expect.changes import parts_of
from ..verify.expect.matchers import NewRecords
from ..verify.plans.signatures import fingerprint
from ..verify.spec import Spec
from .rows import Row, Table
from .store import Store


class Goals:
    """The paths that the expectations name, and the new records that they ask for."""

    def __init__(self, store: Store, spec: Spec, goals: Sequence[Any]) -> None:
        self._store = store
        self.paths: dict[Path, None] = {}
        """Each is a whole table, a whole row, or one value."""
        self.records: defaultdict[Table, list[Any]] = defaultdict(list)
        self.tables: dict[str, Table] = {}
        for goal in map(opened, goals):
            is_whole = spec.expected is not None or not isinstance(goal, Mapping)
            tables = store.catalog.included() if is_whole else store.catalog.with_labels(goal)
            for label, changes in (dict.fromkeys(tables) if is_whole else goal).items():
                if label not in tables:
                    self._refuse_if_unrecorded(label)
                else:
                    table = self.tables[label] = tables[label]
                    for path, goes in self._read(table, changes):
                        if not spec.hides(path):
                            # For a row that must go, all that counts is whether its key is there.
                            self.paths[(*path, table.key[0]) if goes else path] = None
        self.with_paths = {path[0] for path in self.paths}

    def _refuse_if_unrecorded(self, label: Any) -> None:
        store = self._store
        tables = (table.label for table in store.catalog.everything().values())
        if label in [SCHEMA, *store.unrecorded_tables(), *tables]:
            raise SetupError(
                f"`changes` names {label!r}, which the journal does not record. It records rows "
                "of ordinary tables that are not excluded."
            )

    def _read(self, table: Table, changes: Any) -> Iterator[tuple[Path, bool]]:
        """Each path that `changes` names, and whether it is a row that must be deleted."""
        if not isinstance(changes, Mapping | NewRecords):
            yield (table.label,), False
            return
        records, named = parts_of(changes)
        self.records[table] += records
        for key, change in named.items():
            if not table.key:
                yield (table.label,), False
            elif isinstance(change, Mapping) and change:
                yield from (((table.label, key, column), False) for column in change)
            else:
                yield (table.label, key), change is ABSENT

    def read(self) -> dict[Table, list[Row]]:
        """The named rows as they are now."""
        store = self._store
        keys = defaultdict[str, dict[Any, None]](dict)
        for path in self.paths:
            keys[path[0]][path[1] if len(path) > 1 else ABSENT] = None
        found = {}
        for label, table in self.tables.items():
            kinds = [table.types[column] for column in table.key]
            if ABSENT in keys[label] or (keys[label] and not all(map(store.is_comparable, kinds))):
                found[table] = store.rows(table)
                continue
            parts = (key if isinstance(key, tuple) else (key,) for key in keys[label])
            cells = (list(map(store.cell, key, kinds)) for key in parts if len(key) == len(kinds))
            found[table] = list(store.rows_with_keys(table, cells).values())
        return found

    def baseline(self) -> dict[str, Any]:
        """Enough to tell later whether something changed that the journal did not see."""
        store = self._store
        state = {table.label: store.keyed(table, rows) for table, rows in self.read().items()}
        return {
            "values": {
                fingerprint(path): fingerprint(value_at(state, path)) for path in self.paths
            },
            "marks": {table.label: store.mark(table) for table, new in self.records.items() if new},
        }


def value_at(state: Mapping[str, Any], path: Path) -> Any:
    """A value in `{table: {key: row}}`. A whole table is given as its rows in a fixed order."""
    if len(path) == 1:
        return sorted(map(ascii, state.get(path[0], {}).values()))
    value: Any = state
    for key in path:
        value = value.get(key, ABSENT) if isinstance(value, Mapping) else ABSENT
    return value
