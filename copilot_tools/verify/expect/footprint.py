"""The part of a world that one task's `changes` speak of, for tasks that work side by side."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..diff.differ import Differ
from ..diff.paths import Path
from ..diff.values import ABSENT, ATTRIBUTES, LEAVES, SCALARS, details_of, leaf_identity, plain
from .changes import as_table, key_to_delete, parts_of, with_key
from .matchers import NewRecords


def cut_down(state: Any, changes: Any, differ: Differ, path: Path = ()) -> Any:
    """A copy of only those parts of `state` that `changes` speaks of."""
    if not isinstance(changes, Mapping | NewRecords):
        return plain(state, path)
    state = as_table(state, differ.spec, path)
    if not isinstance(state, dict | list):
        return state
    records, named = parts_of(changes)

    def is_wanted(key: Any, item: Any) -> bool:
        return any(differ.matches(with_key(new, key, item), item, (*path, key)) for new in records)

    details = details_of(state)
    beside = {**details.get(ATTRIBUTES, {}), **details}
    if isinstance(state, list):
        if _moves_items(records, named):
            return plain(state, path)
        if not named:
            return type(state)(plain(item, path) for item in state[:] if is_wanted(ABSENT, item))
        state = {n: state[n] for n in named if type(n) is int and n < len(state)}
    items = state.copy().items() if records else ()
    kept = {key: plain(item, (*path, key)) for key, item in items if is_wanted(key, item)}
    for key, change in named.items():
        key = key_to_delete(key, state) if change is ABSENT else key
        if (item := state.get(key, beside.get(key, ABSENT))) is not ABSENT:
            kept[key] = cut_down(item, change, differ, (*path, key))
    return kept


def _moves_items(records: tuple[Any, ...], named: Mapping[Any, Any]) -> bool:
    """Whether changes to a list depend on, or alter, where its other items are."""
    from_the_end = any(type(index) is int and index < 0 for index in named)
    return from_the_end or bool(records and named) or any(v is ABSENT for v in named.values())


class Claims:
    """The paths and new records of the tasks so far, to tell whether one more overlaps them."""

    def __init__(self, *, new_records: bool = True) -> None:
        """Where it is known who made each new record, `new_records` need not be claimed."""
        self._new_records = new_records
        self._paths: set[Path] = set()
        self._parents: set[Path] = set()
        # For each table and each set of fields, the literal values of its new records.
        self._records: defaultdict[Path, defaultdict[frozenset[Any], set[frozenset[Any]]]]
        self._records = defaultdict(lambda: defaultdict(set))
        self._edits: defaultdict[Path, list[dict[Path, Any]]] = defaultdict(list)

    def add(self, changes: Any, start: Any = None) -> bool:
        """Claim what `changes` names, and say whether all of it was free.

        `start` is the `cut_down` world, if known. It shows which paths are lists.
        """
        claims = [c for c in _claims(changes, start, ()) if self._new_records or c[1] is None]
        free = not any(self._is_taken(*claim) for claim in claims)
        # An edit could make another record look like a task's new one.
        edits = list(_edits(changes, ()))
        for table, edit in edits:
            records = (dict(r) for alike in self._records.get(table, {}).values() for r in alike)
            free = free and not any(_could_make(edit, record) for record in records)
        for table, record in claims:
            if record is not None:
                free = free and not any(_could_make(edit, record) for edit in self._edits[table])
        for table, edit in edits:
            self._edits[table].append(edit)
        for path, fields in claims:
            self._parents.update(path[:length] for length in range(len(path)))
            if fields is None:
                self._paths.add(path)
            else:
                self._parents.add(path)
                self._records[path][frozenset(fields)].add(frozenset(fields.items()))
        return free

    def _is_taken(self, path: Path, fields: dict[Any, Any] | None) -> bool:
        if any(path[:length] in self._paths for length in range(len(path) + 1)):
            return True
        if fields is None:
            return path in self._parents
        # Two new records can be mistaken for each other unless some literal field differs.
        for names, others in self._records[path].items():
            shared = frozenset(item for item in fields.items() if item[0] in names)
            if shared in others or (len(shared) < len(names) and any(shared <= o for o in others)):
                return True
        return False


def _claims(changes: Any, start: Any, path: Path) -> Iterator[tuple[Path, dict[Any, Any] | None]]:
    """Each path that `changes` sets, and each table that gets a record, with its literal fields."""
    if not isinstance(changes, Mapping | NewRecords):
        yield path, None
        return
    records, named = parts_of(changes)
    if isinstance(start, list) and named:
        yield path, None
        return
    yield from ((path, dict(_literals(record, ()))) for record in records)
    for key, change in named.items():
        yield from _claims(
            change, start.get(key) if isinstance(start, dict) else None, (*path, key)
        )


def _edits(changes: Any, path: Path) -> Iterator[tuple[Path, dict[Path, Any]]]:
    """For each record that `changes` names by its key: its table, and the literal values set."""
    if isinstance(changes, Mapping | NewRecords):
        for key, change in parts_of(changes)[1].items():
            yield path, {(): ABSENT} if change is ABSENT else dict(_literals(change, ()))
            yield from _edits(change, (*path, key))


def _could_make(edit: dict[Path, Any], record: dict[Path, Any]) -> bool:
    if edit.get(()) is ABSENT:  # a new record may be given the key that a deletion has freed
        return True
    shared = edit.keys() & record.keys()
    return bool(shared) and all(edit[field] == record[field] for field in shared)


def _literals(record: Any, field: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(record, dict):
        for key, value in record.items():
            yield from _literals(value, (*field, key))
    elif type(record) in SCALARS or isinstance(record, LEAVES):
        yield field, leaf_identity(record)
