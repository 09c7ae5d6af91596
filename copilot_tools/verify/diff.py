"""The three-way diff: where `final` departs from `expected`, named by what `start` held."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, TypeAlias

import orjson

from . import pairing
from .changes import by_key, overlay, with_key
from .details import detail_comparisons, with_named_attributes
from .foreign import Equals, as_matcher
from .matchers import Anything, Approx, Matcher, NewRecords, OneOf, Regex
from .paths import Path, Selector, show_path
from .spec import Spec
from .values import (
    ABSENT,
    LEAVES,
    UNREAD,
    Bag,
    Detailed,
    check_depth,
    details_of,
    leaf_identity,
    opened,
    plain,
    with_details,
    with_plain_keys,
)

Kind: TypeAlias = Literal["missing", "wrong", "side_effect"]
# A path, and the start, expected and final values there.
_Comparison: TypeAlias = tuple[Path, Any, Any, Any]

# Larger containers are compared record by record, so that no record is read twice.
_RECORD_SIZE = 64


@dataclass(frozen=True)
class Difference:
    """One path at which the final state is not as expected.

    Args:
        kind: `missing` if it should have changed and did not, `wrong` if it changed to something
            else, and `side_effect` if it changed and should not have.
        path: The keys that lead to the value.
        start: The value before the run. A value that is not there is `ABSENT`.
        expected: The value that the run should have left.
        actual: The value that it left.

    >>> Difference("missing", ("A17",), start="paid", expected="refunded", actual="paid").path
    ('A17',)
    """

    kind: Kind
    path: tuple[Any, ...]
    start: Any
    expected: Any
    actual: Any


def _as_json(value: Any) -> Any:
    if isinstance(value, (bytes, *LEAVES)):
        return ""  # `==` has compared it already
    if isinstance(value, Detailed) and not any(value.details.values()):
        return dict(value) if isinstance(value, dict) else list(value)  # type: ignore[call-overload]
    raise TypeError


def _identical(a: Any, b: Any) -> bool:
    """Sure equality, at C speed. `==` takes True for 1, and the JSON bytes do not."""
    try:
        if a != b:
            return False
        option = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS
        return orjson.dumps(a, _as_json, option) == orjson.dumps(b, _as_json, option)
    except Exception:  # not JSON, too deep, or an odd `__eq__`: the slow way decides
        return False


class _HasMatcher(Exception):
    """A value that holds a matcher has no identity by which to pair it."""


class Differ:
    """Walks three states together, and notes what the spec hid and what it could not judge."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.hidden: defaultdict[Selector, list[Path]] = defaultdict(list)
        self.broken: dict[str, None] = {}
        self.unread: dict[Path, str] = {}

    def differences(self, start: Any, expected: Any, final: Any) -> list[Difference]:
        return [
            Difference(self.kind(path, *values), path, *(plain(value, path) for value in values))
            for path, *values in self._walk((), start, expected, final, note_hidden=True)
        ]

    def kind(self, path: Path, start: Any, expected: Any, final: Any) -> Kind:
        if self.matches(start, final, path, start):
            return "missing"
        return "side_effect" if self.matches(expected, start, path, start) else "wrong"

    def matches(self, expected: Any, final: Any, path: Path = (), start: Any = ABSENT) -> bool:
        return next(self._walk(path, start, expected, final, note_hidden=False), None) is None

    def _walk(
        self, path: Path, start: Any, expected: Any, final: Any, *, note_hidden: bool
    ) -> Iterator[_Comparison]:
        check_depth(path)
        if self.spec.ignored and (rule := self.spec.ignoring(path)):
            if note_hidden and not _equal_or_unreadable(expected, final, path):
                self.hidden[rule].append(path)
            return
        expected = expected if expected is start else as_matcher(expected)
        start, expected, final = opened(start, path), opened(expected, path), opened(final, path)
        if isinstance(expected, NewRecords):
            expected = self.with_new_records(path, start, expected, final)
        if field := self.spec.key_field(path):
            start, expected, final = (
                by_key(value, field, path, self.spec) if isinstance(value, list) else value
                for value in (start, expected, final)
            )
        if isinstance(expected, dict) and isinstance(final, dict):
            start, expected, final = map(with_plain_keys, (start, expected, final))
            start, final = (with_named_attributes(value, expected) for value in (start, final))
            parts = self._fields(path, start if isinstance(start, dict) else {}, expected, final)
        elif isinstance(expected, list) and isinstance(final, list):
            parts = self._items(path, start if isinstance(start, list) else [], expected, final)
        else:
            if not self._leaf_matches(path, start, expected, final):
                yield path, start, expected, final
            return
        if details := details_of(final):
            parts = chain(parts, detail_comparisons(path, start, expected, final, self.spec))
            self.unread |= {(*path, name): kind for name, kind in details.get(UNREAD, {}).items()}
        for part in parts:
            yield from self._walk(*part, note_hidden=note_hidden)

    def _leaf_matches(self, path: Path, start: Any, expected: Any, final: Any) -> bool:
        if isinstance(expected, OneOf):
            return any(self.matches(option, final, path, start) for option in expected.options)
        if not isinstance(expected, Matcher):
            return bool(leaf_identity(expected) == leaf_identity(final))
        try:
            return final is not ABSENT and expected.matches(plain(final, path))
        except Exception as error:
            self.broken[f"{expected!r} raised {type(error).__name__} at {show_path(path)}."] = None
            return False

    def _fields(
        self, path: Path, start: dict[Any, Any], expected: dict[Any, Any], final: dict[Any, Any]
    ) -> Iterator[_Comparison]:
        for key, wanted in expected.items():
            found = final.get(key, ABSENT)
            if type(wanted) is str and wanted == found:
                continue
            is_table = isinstance(wanted, dict) and len(wanted) > _RECORD_SIZE
            if is_table or found is ABSENT or not _identical(wanted, found):
                yield (*path, key), start.get(key, ABSENT), wanted, found
        if not final.keys() <= expected.keys():
            for key, found in final.items():
                if key not in expected:
                    yield (*path, key), start.get(key, ABSENT), ABSENT, found

    def _items(
        self, path: Path, start: list[Any], expected: list[Any], final: list[Any]
    ) -> Iterator[_Comparison]:
        ordered = not self._is_unordered(path, start, expected, final)
        found_at = self._pair(path, expected, final, ordered)
        unequal = [
            row
            for row, wanted in enumerate(expected)
            if row not in found_at or not _identical(wanted, final[found_at[row]])
        ]
        extra = sorted(set(range(len(final))) - set(found_at.values()))
        if not unequal and not extra:
            return
        was_at = self._pair(path, expected, start, ordered)
        for row in unequal:
            before = start[was_at[row]] if row in was_at else ABSENT
            found = final[found_at[row]] if row in found_at else ABSENT
            yield (*path, found_at.get(row, row)), before, expected[row], found
        # An extra item is a missing change if it was there at the start and had to go.
        to_go = [start[i] for i in sorted(set(range(len(start))) - set(was_at.values()))]
        stayed = self._pair(path, [final[column] for column in extra], to_go, ordered=False)
        for index, column in enumerate(extra):
            before = to_go[stayed[index]] if index in stayed else ABSENT
            yield (*path, column), before, ABSENT, final[column]

    def _is_unordered(self, path: Path, *lists: Any) -> bool:
        return any(isinstance(items, Bag) for items in lists) or self.spec.is_unordered(path)

    def _pair(self, path: Path, left: list[Any], right: list[Any], ordered: bool) -> pairing.Pairs:
        def fits(row: int, column: int) -> bool:
            a, b = left[row], right[column]
            return _identical(a, b) or self.matches(a, b, (*path, column))

        def identities(items: list[Any]) -> pairing.Identities:
            return lambda begin, end: [
                self._identity_or_none(items[index], (*path, index)) for index in range(begin, end)
            ]

        if ordered:
            sizes = len(left), len(right)
            return pairing.in_order(sizes, fits, identities(left), identities(right))
        ours = identities(left)(0, len(left))
        pairs = pairing.by_identity(ours, identities(right)(0, len(right)))
        loose = {row: left[row] for row, identity in enumerate(ours) if identity is None}
        free = sorted(set(range(len(right))) - set(pairs.values())) if loose else []
        return pairs | self._best_fit((*path, 0), loose, {c: right[c] for c in free}, fits)

    def _best_fit(
        self, path: Path, rows: Mapping[int, Any], columns: Mapping[int, Any], fits: pairing.Fits
    ) -> pairing.Pairs:
        """Pair expected records with found ones, trying only those with the same literal fields."""
        indexes: dict[tuple[Path, ...], defaultdict[Hashable, list[int]]] = {}
        groups: dict[Hashable, pairing.Group] = {}
        # All at once, because a matcher is known by its `id` only while it lives.
        leaves = {row: list(self._leaves(record, path, ())) for row, record in rows.items()}
        for row in rows:
            literals, matchers = {}, []
            for field, value in leaves[row]:
                if (identity := self._identity_or_none(value, (*path, *field))) is None:
                    matchers.append((field, _matcher_identity(value)))
                else:
                    literals[field] = identity
            fields, values = tuple(literals), tuple(literals.values())
            if fields not in indexes:
                indexes[fields] = defaultdict(list)
                for column, found in columns.items():
                    held = (self._identity_or_none(_at(found, f), (*path, *f)) for f in fields)
                    indexes[fields][tuple(held)].append(column)
            alike = fields, values, tuple(matchers)
            groups.setdefault(alike, pairing.Group([], indexes[fields][values])).rows.append(row)
        pairs = pairing.best_fit(list(groups.values()), fits)
        # A rule that ignores a field under one key alone is unknown to the indexes.
        rest, free = rows.keys() - pairs.keys(), sorted(columns.keys() - set(pairs.values()))
        if self.spec.ignored and len(rest) * len(free) <= pairing.SEARCH_LIMIT:
            pairs |= pairing.best_fit([pairing.Group([row], free) for row in sorted(rest)], fits)
        return pairs

    def _leaves(self, value: Any, path: Path, field: Path) -> Iterator[tuple[Path, Any]]:
        """The compared fields of a record, however deep."""
        check_depth(field)
        if self.spec.ignoring((*path, *field)):
            return
        value = with_plain_keys(opened(as_matcher(value), path))
        if isinstance(value, dict) and value:
            for key, item in value.items():
                yield from self._leaves(item, path, (*field, key))
        else:
            yield field, value

    def _identity_or_none(self, value: Any, path: Path) -> Hashable | None:
        try:
            return (self._identity(value, path),)
        except _HasMatcher:
            return None

    def _identity(self, value: Any, path: Path) -> Hashable:
        """Equal for values between which there would be no difference."""
        check_depth(path)
        value = with_plain_keys(opened(as_matcher(value), path))
        if isinstance(value, Matcher | OneOf | NewRecords):
            raise _HasMatcher
        if not isinstance(value, dict | list):
            leaf: Hashable = leaf_identity(value)
            return leaf
        parts = [
            (key, item if type(item) is str else self._identity(item, (*path, key)))
            for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
            if item is not ABSENT and not (self.spec.ignored and self.spec.ignoring((*path, key)))
        ]
        if isinstance(value, dict):
            return frozenset(parts)
        if self._is_unordered(path, value):
            return "bag", frozenset(Counter(identity for _, identity in parts).items())
        return "list", tuple(identity for _, identity in parts)

    def with_new_records(self, path: Path, start: Any, new: NewRecords, final: Any) -> Any:
        """The table that `new` stands for, with the keys that the run really generated."""
        if not isinstance(start, dict | list):
            start = [] if isinstance(final, list) else {}
        field = self.spec.key_field(path)
        if field and isinstance(start, list) and isinstance(final, list):
            start, final = (by_key(items, field, path, self.spec) for items in (start, final))
        kept = overlay(start, new.changes, self.spec, path)
        if isinstance(kept, list):
            tail = final[len(kept) :] if isinstance(final, list) else []
            fresh = dict(enumerate(tail, len(kept)))
        else:
            table = with_plain_keys(final) if isinstance(final, dict) else {}
            fresh = {key: record for key, record in table.items() if key not in kept}
        keys = list(fresh)

        def wanted(row: int, key: Any) -> Any:
            record = new.records[row]
            return record if isinstance(kept, list) else with_key(record, key, fresh.get(key))

        def fits(row: int, column: int) -> bool:
            key = keys[column]
            return self.matches(wanted(row, key), fresh[key], (*path, key))

        records, found = dict(enumerate(new.records)), dict(enumerate(fresh.values()))
        pairs = self._best_fit((*path, "<new>"), records, found, fits)
        taken = set(pairs.values())
        # A record that fits nothing is set against a leftover, to show which fields are wrong.
        spare = chain(
            (key for column, key in enumerate(keys) if column not in taken),
            (f"<new {number}>" for number in range(1, len(new.records) + 1)),
        )
        rows = {keys[pairs[r]] if r in pairs else next(spare): r for r in range(len(new.records))}
        in_order = [*(key for key in keys if key in rows), *(k for k in rows if k not in fresh)]
        added = {key: wanted(rows[key], key) for key in in_order}
        whole = type(kept)([*kept, *added.values()]) if isinstance(kept, list) else kept | added
        return with_details(whole, details_of(kept))


def _at(record: Any, field: Path) -> Any:
    for key in field:
        record = with_named_attributes(with_plain_keys(opened(record)), {key: None})
        record = record.get(key, ABSENT) if isinstance(record, dict) else ABSENT
    return record


def _matcher_identity(matcher: Any) -> Hashable:
    """Equal only for matchers that are sure to accept the same values."""
    if isinstance(matcher, Equals):
        return id(matcher.other)
    return repr(matcher) if type(matcher) in (Anything, Approx, Regex) else id(matcher)


def _equal_or_unreadable(expected: Any, final: Any, path: Path) -> bool:
    """Ignoring a path also excuses it from being comparable."""
    try:
        return Differ(Spec()).matches(expected, final, path)
    except (TypeError, ValueError):
        return True
