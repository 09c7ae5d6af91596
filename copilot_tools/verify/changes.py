"""Lay `changes` over a state, combine them, and cut a state down to the paths that they name."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from .matchers import NewRecords
from .paths import Path, show_path
from .spec import Spec
from .values import ABSENT, check_depth, opened, plain


def by_key(items: list[Any], field: str, path: Path) -> dict[Any, Any]:
    """A list of records as a table."""
    table = {}
    for index, item in enumerate(items):
        record = opened(item, path)
        key = record.get(field, ABSENT) if isinstance(record, dict) else ABSENT
        if key is ABSENT or not isinstance(key, Hashable) or key in table:
            key = f"<item {index}>"  # so that a repeat or a stray item shows as a difference
        table[key] = item
    return table


def overlay(start: Any, changes: Any, spec: Spec, path: Path = ()) -> Any:
    """The expected state. Mappings merge, key by key; anything else replaces."""
    if not isinstance(changes, Mapping):
        return changes
    check_depth(path)
    base = opened(start, path)
    if isinstance(base, list):
        if field := spec.key_field(path):
            base = by_key(base, field, path)
        elif all(type(index) is int for index in changes):
            return _overlay_items(base, changes, spec, path)
    merged = dict(base) if isinstance(base, dict) else {}
    for key, change in changes.items():
        merged[key] = overlay(merged.get(key, ABSENT), change, spec, (*path, key))
    return merged


def _overlay_items(base: list[Any], changes: Mapping[int, Any], spec: Spec, path: Path) -> Any:
    items = list(base)
    for index, change in changes.items():
        if not -len(items) <= index < len(items):
            raise ValueError(f"`changes` names {show_path((*path, index))}, which is not there.")
        items[index] = overlay(items[index], change, spec, (*path, index))
    return type(base)(item for item in items if item is not ABSENT)


def combine(first: Any, second: Any) -> Any:
    """The changes that making `first` and then `second` comes to."""
    if not isinstance(first, Mapping | NewRecords) or not isinstance(second, Mapping | NewRecords):
        return second
    (old_records, old), (new_records, new) = _parts(first), _parts(second)
    merged = dict(old)
    for key, change in new.items():
        merged[key] = combine(merged.get(key), change)
    records = (*old_records, *new_records)
    return NewRecords(*records, changes=merged) if records else merged


def _parts(changes: Mapping[Any, Any] | NewRecords) -> tuple[tuple[Any, ...], Mapping[Any, Any]]:
    return (changes.records, changes.changes) if isinstance(changes, NewRecords) else ((), changes)


def named_paths(changes: Any, path: Path = ()) -> Iterator[Path]:
    """Each value that `changes` sets. A new record has no key yet, so it stands for itself."""
    if not isinstance(changes, Mapping | NewRecords):
        yield path
        return
    records, named = _parts(changes)
    yield from ((*path, repr(record)) for record in records)
    for key, change in named.items():
        yield from named_paths(change, (*path, key))


def with_key(wanted: Any, key: Any, record: Any) -> Any:
    """`wanted`, plus the one unnamed field in which `record` repeats its generated key."""
    fields, record = opened(wanted), opened(record)
    if not isinstance(fields, dict) or not isinstance(record, dict):
        return wanted
    unnamed = ((name, value) for name, value in record.items() if name not in fields)
    name = next((n for n, value in unnamed if type(value) is type(key) and value == key), ABSENT)
    return wanted if name is ABSENT else {**fields, name: key}


def own_paths(
    state: Any, changes: Any, matches: Callable[[Any, Any, Path], bool], path: Path = ()
) -> Any:
    """A copy of only those parts of `state` that `changes` speaks of."""
    state = opened(state, path)
    if not isinstance(changes, Mapping | NewRecords) or not isinstance(state, dict | list):
        return plain(state, path)
    records, named = _parts(changes)

    def is_wanted(key: Any, item: Any) -> bool:
        return any(matches(with_key(new, key, item), item, (*path, key)) for new in records)

    if isinstance(state, list):
        items = plain(state, path)
        return items if named else type(state)(i for i in items if is_wanted(ABSENT, i))
    kept = {k: item for k, item in plain(state).items() if is_wanted(k, item)} if records else {}
    return kept | {
        key: own_paths(state[key], change, matches, (*path, key))
        for key, change in named.items()
        if key in state
    }
