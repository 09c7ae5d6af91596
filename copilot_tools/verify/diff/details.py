"""Compare what lies beside a container's items: attributes, order, file modes, a schema."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..spec import Spec
from .paths import Path
from .values import ABSENT, ATTRIBUTES, CLASSES, ORDER, UNREAD, details_of, with_details

GITIGNORE = "<gitignore>"
LEFT_OUT = "<left out>"
"""The names of the ignored files and folders that a snapshot has passed over."""
MODES = "<modes>"
NOT_EMPTY = "//"
"""Among the modes, this follows the name of a folder that holds something which was left out."""
ROWIDS = "<rowids>"
SCHEMA = "<schema>"


def is_folder(state: Any) -> bool:
    """Whether this is the snapshot of a folder."""
    return MODES in details_of(state)


def with_named_attributes(value: Any, expected: Any) -> Any:
    """`value` with those of its attributes that `expected` names as keys among its items."""
    attributes = details_of(value).get(ATTRIBUTES)
    if not attributes or not isinstance(value, dict) or not isinstance(expected, dict):
        return value
    named = {k: item for k, item in attributes.items() if k in expected and k not in value}
    return with_details({**value, **named}, details_of(value)) if named else value


def detail_comparisons(
    path: Path, start: Any, expected: Any, final: Any, spec: Spec
) -> Iterator[Any]:
    """For each detail of `final`: its path, and its start, expected and final values."""
    known = expected if details_of(expected) else start
    for name, found in details_of(final).items():
        if name in (UNREAD, LEFT_OUT) or name not in details_of(known):
            continue
        before = details_of(start).get(name, {})
        wanted = details_of(known)[name]
        if name == ATTRIBUTES:
            for key in wanted | found:
                if not _is_compared_as_item(key, start, expected, final):
                    yield (*path, key), *(v.get(key, ABSENT) for v in (before, wanted, found))
        elif name == GITIGNORE:  # two snapshots that left out different files
            yield (*path, name), before, wanted, found
        elif name == ORDER:
            shared = set(wanted) & set(found)
            yield (*path, name), *([k for k in v if k in shared] for v in (before, wanted, found))
        elif name in (CLASSES, ROWIDS):  # one that comes or goes does so with an object or a row
            both = [key for key in wanted if key in found]
            yield (
                (*path, name),
                *({k: v.get(k, ABSENT) for k in both} for v in (before, wanted, found)),
            )
        else:
            sides: list[dict[str, Any]] = [{}, {}, {}]
            for key in wanted | found:
                values = [v.get(key, ABSENT) for v in (before, wanted, found)]
                if values[1] == values[2] or key.endswith(NOT_EMPTY):
                    continue
                if spec.ignoring((*path, key)):
                    continue
                if not _follows_from_items(key, values[1], expected, final, (wanted, found)):
                    rows = bool(expected.get(key)) and bool(final.get(key))
                    for side, value in zip(sides, _without_seen_columns(values, rows), strict=True):
                        side[key] = value
            yield (*path, name), *sides


def _is_compared_as_item(key: str, start: Any, expected: Any, final: Any) -> bool:
    """Whether the attribute is among the items: named there, or now set on the instance."""
    if not isinstance(final, dict):
        return False
    if key in final and key not in details_of(final)[ATTRIBUTES]:
        return not isinstance(start, dict) or key not in start or _was_named(key, start)
    return key in expected and (_was_named(key, start) or _was_named(key, final))


def _was_named(key: str, value: Any) -> bool:
    attributes = details_of(value).get(ATTRIBUTES, {})
    return (
        key in attributes and isinstance(value, dict) and value.get(key, ABSENT) is attributes[key]
    )


def _follows_from_items(
    key: str, wanted: Any, expected: Any, final: Any, sides: tuple[Mapping[str, Any], ...]
) -> bool:
    """Whether a detail came or went only because its file or table did."""
    if key.endswith("/"):  # a folder, which is not an item itself
        holders = [side for side in sides if key in side]
        return len(holders) == 1 and any(k != key and k.startswith(key) for k in holders[0])
    if wanted is ABSENT:
        return key in final
    return key not in final and key in expected


def _without_seen_columns(values: list[Any], has_rows: bool) -> list[Any]:
    """Where a table has rows, a column that came or went shows in them, and is judged there."""
    if not all(isinstance(value, dict) and "columns" in value for value in values[1:]):
        return values
    wanted, found = (value["columns"].keys() for value in values[1:])
    if wanted == found:
        return values
    kept = wanted & found if has_rows else wanted | found

    def reduced(table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        columns = {name: kind for name, kind in table["columns"].items() if name in kept}
        return {**table, "columns": columns, "definition": ABSENT}

    return list(map(reduced, values))
