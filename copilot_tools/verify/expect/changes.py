"""Lay `changes` over a state, to get the state that is expected."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..diff.paths import Path, show_path
from ..diff.values import (
    ABSENT,
    ATTRIBUTES,
    check_depth,
    details_of,
    opened,
    with_details,
    with_plain_keys,
)
from ..spec import Spec
from .matchers import NewRecords


@dataclass(frozen=True)
class Change:
    """One thing that was changed, as `Journal.changes` gives it.

    Args:
        path: `(table, key)` for an insert or a delete, and `(table, key, column)` for an update.
            The rows of a table with no key are numbered.
        op: `insert`, `update` or `delete`.
        before: The row or the value before. It is `ABSENT` for an insert.
        after: The row or the value after. It is `ABSENT` for a delete.

    >>> Change(("orders", 17, "status"), "update", before="paid", after="refunded").after
    'refunded'
    """

    path: tuple[Any, ...]
    op: Literal["insert", "update", "delete"]
    before: Any
    after: Any


@dataclass(frozen=True)
class Replacement:
    """In `changes`, a value that takes the place of the old one, even if both are mappings."""

    value: Any


def by_key(items: list[Any], field: str, path: Path, spec: Spec) -> dict[Any, Any]:
    """A list of records as a table."""
    table = {}
    for index, item in enumerate(items):
        record = opened(item, path)
        key = record.get(field, ABSENT) if isinstance(record, dict) else ABSENT
        key = str(key) if spec.text_keys and key is not ABSENT else key
        if key is ABSENT or not isinstance(key, Hashable) or key in table:
            key = f"<item {index}>"  # so that a repeat or a stray item shows as a difference
        table[key] = item
    result: dict[Any, Any] = with_plain_keys(with_details(table, details_of(items)))
    return result


def as_table(value: Any, spec: Spec, path: Path) -> Any:
    """`value` opened, and keyed if it is a list whose items are matched by a field."""
    value = opened(value, path)
    if isinstance(value, list) and (field := spec.key_field(path)):
        return by_key(value, field, path, spec)
    return with_plain_keys(value)


def parts_of(changes: Mapping[Any, Any] | NewRecords) -> tuple[tuple[Any, ...], Mapping[Any, Any]]:
    """The new records that `changes` asks for, and its changes by key."""
    if isinstance(changes, NewRecords):
        return changes.records, with_plain_keys(changes.changes)
    return (), with_plain_keys(dict(changes))


def overlay(start: Any, changes: Any, spec: Spec, path: Path = ()) -> Any:
    """The expected state. Mappings merge, key by key; anything else replaces."""
    if not isinstance(changes, Mapping):
        return changes.value if isinstance(changes, Replacement) else changes
    check_depth(path)
    base = as_table(start, spec, path)
    named = dict(parts_of(changes)[1])
    details = dict(details_of(base))
    for name in named.keys() & details.keys():
        details[name] = overlay(details[name], named.pop(name), spec, (*path, name))
    if isinstance(base, list):
        if ATTRIBUTES in details:  # a list has no text keys, so these name its attributes
            attributes = {key: named.pop(key) for key in list(named) if isinstance(key, str)}
            details[ATTRIBUTES] = overlay(details[ATTRIBUTES], attributes, spec, path)
        if spec.text_keys and all(key.removeprefix("-").isdecimal() for key in named):
            named = {int(key): change for key, change in named.items()}
        if all(type(index) is int for index in named):
            return with_details(_overlay_items(base, named, spec, path), details)
    merged = dict(base) if isinstance(base, dict) else {}
    for key, change in named.items():
        key = key_to_delete(key, merged) if change is ABSENT else key
        old = merged.get(key, details.get(ATTRIBUTES, {}).get(key, ABSENT))
        merged[key] = overlay(old, change, spec, (*path, key))
    return with_details(merged, details)


def key_to_delete(key: Any, table: Mapping[Any, Any]) -> Any:
    """`key`, or its twin if that is in the table. Deleting "1" where there is a 1 must not pass."""
    twin = str(key) if type(key) is int else key
    if type(key) is str and key.isdecimal() and len(key) < 30:
        twin = int(key)
    return twin if key not in table and twin in table else key


def _overlay_items(base: list[Any], changes: Mapping[int, Any], spec: Spec, path: Path) -> Any:
    items = list(base)
    for index, change in changes.items():
        if not -len(items) <= index < len(items):
            raise ValueError(f"`changes` names {show_path((*path, index))}, which is not there.")
        items[index] = overlay(items[index], change, spec, (*path, index))
    return type(base)(item for item in items if item is not ABSENT)


def with_key(wanted: Any, key: Any, record: Any) -> Any:
    """`wanted`, plus the one unnamed field in which `record` repeats its generated key."""
    fields = opened(wanted)
    record = opened(record)
    if not isinstance(fields, dict) or not isinstance(record, dict):
        return wanted
    unnamed = ((name, value) for name, value in record.items() if name not in fields)
    name = next((n for n, value in unnamed if type(value) is type(key) and value == key), ABSENT)
    return wanted if name is ABSENT else {**fields, name: key}
