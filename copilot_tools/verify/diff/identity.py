"""Hash the items of lists and tables, so that pairing them need not try every pair."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from ..expect.foreign import Equals, as_matcher
from ..expect.matchers import Anything, Approx, Matcher, NewRecords, OneOf, Regex
from ..spec import Spec
from . import pairing
from .details import with_named_attributes
from .paths import Path
from .values import ABSENT, SCALARS, Bag, check_depth, leaf_identity, opened, with_plain_keys


class _HasMatcher(Exception):
    """A value that holds a matcher has no identity by which to pair it."""


def is_unordered(spec: Spec, path: Path, *lists: Any) -> bool:
    """Whether these lists are compared without their order."""
    return any(isinstance(items, Bag) for items in lists) or spec.is_unordered(path)


def identity_of(spec: Spec, value: Any, path: Path) -> Hashable | None:
    """A hashable that is equal for equal values, or `None` if the value holds a matcher."""
    try:
        return (None,) if (identity := _identity(spec, value, path)) is None else identity
    except _HasMatcher:
        return None


def _identity(spec: Spec, value: Any, path: Path) -> Hashable:
    """Equal for values between which there would be no difference."""
    if type(value) in SCALARS:
        return leaf_identity(value)  # type: ignore[no-any-return]
    check_depth(path)
    value = with_plain_keys(opened(as_matcher(value), path))
    if isinstance(value, Matcher | OneOf | NewRecords):
        raise _HasMatcher
    if not isinstance(value, dict | list):
        leaf: Hashable = leaf_identity(value)
        return leaf
    parts = [
        (key, item if type(item) is str else _identity(spec, item, (*path, key)))
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        if item is not ABSENT and not (spec.ignored and spec.ignoring((*path, key)))
    ]
    if isinstance(value, dict):
        return frozenset(parts)
    if is_unordered(spec, path, value):
        return "bag", frozenset(Counter(identity for _, identity in parts).items())
    return "list", tuple(identity for _, identity in parts)


def pair_records(
    spec: Spec, path: Path, rows: Mapping[int, Any], columns: Mapping[int, Any], fits: pairing.Fits
) -> pairing.Pairs:
    """Pair expected records with found ones, trying only those with the same literal fields."""
    indexes: dict[tuple[Path, ...], defaultdict[Hashable, list[int]]] = {}
    groups: dict[Hashable, pairing.Group] = {}
    shapes: dict[Hashable, int] = {}
    alive = []  # a matcher is known by its `id` only while it lives
    for row, record in rows.items():
        literals = {}
        matchers = []
        for field, value in _leaves(spec, record, path, ()):
            if (identity := identity_of(spec, value, (*path, *field))) is None:
                matchers.append((field, _matcher_identity(value)))
                alive.append(value)
            else:
                literals[field] = identity
        fields = tuple(literals)
        values = tuple(literals.values())
        if fields not in indexes:
            indexes[fields] = defaultdict(list)
            for column, found in columns.items():
                held = (identity_of(spec, _at(found, f), (*path, *f)) for f in fields)
                indexes[fields][tuple(held)].append(column)
        alike = shapes.setdefault((fields, *matchers), len(shapes)), values
        groups.setdefault(alike, pairing.Group([], indexes[fields][values])).rows.append(row)
    pairs = pairing.best_fit(list(groups.values()), fits)
    # A rule that ignores a field under one key alone is unknown to the indexes.
    rest = rows.keys() - pairs.keys()
    free = sorted(columns.keys() - set(pairs.values()))
    if spec.ignored and len(rest) * len(free) <= pairing.SEARCH_LIMIT:
        pairs |= pairing.best_fit([pairing.Group([row], free) for row in sorted(rest)], fits)
    return pairs


def _leaves(spec: Spec, value: Any, path: Path, field: Path) -> Iterator[tuple[Path, Any]]:
    """The compared fields of a record, however deep."""
    check_depth(field)
    if spec.ignored and spec.ignoring((*path, *field)):
        return
    value = with_plain_keys(opened(as_matcher(value), path))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(spec, item, path, (*field, key))
    else:
        yield field, value


def _at(record: Any, field: Path) -> Any:
    for key in field:
        if type(record) is not dict or key not in record:
            record = with_named_attributes(with_plain_keys(opened(record)), {key: None})
        record = record.get(key, ABSENT) if isinstance(record, dict) else ABSENT
    return record


def _matcher_identity(matcher: Any) -> Hashable:
    """Equal only for matchers that are sure to accept the same values."""
    if isinstance(matcher, Equals):
        return id(matcher.other)
    return repr(matcher) if type(matcher) in (Anything, Approx, Regex) else id(matcher)
