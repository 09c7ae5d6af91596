"""The three-way diff: where `final` departs from `expected`, named by what `start` held."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import orjson

from ..expect.changes import by_key, overlay, with_key
from ..expect.foreign import as_matcher
from ..expect.matchers import Matcher, NewRecords, OneOf
from ..spec import Spec
from . import pairing
from .details import detail_comparisons, with_named_attributes
from .identity import identity_of, is_unordered, pair_records
from .paths import Path, Selector, show_path
from .values import (
    ABSENT,
    LEAVES,
    SCALARS,
    UNREAD,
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

UNVERIFIED = ("<unverified>",)
# Larger containers are compared record by record, so that no record is read twice.
_RECORD_SIZE = 64
_ONLY_PLAIN_TYPES = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS


class Feedback(NamedTuple):
    """What a model may be shown of a difference, beside its path. An empty text shows nothing."""

    expected: str = ""
    start: str = ""
    rule: str = ""
    """The words for the rule, where the whole ones may quote a value."""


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
        rule: The rule that was broken, in words, if one was. A count or a `Require` is about many
            changes, so its difference has the path `("<rules>",)` and no values. For
            something that could not be checked, the path is `("<unverified>",)` and this says why.
        feedback: The part of its values that `Report.to_prompt` shows to a model, as text.

    >>> Difference("missing", ("A17",), start="paid", expected="refunded", actual="paid").path
    ('A17',)
    """

    kind: Kind
    path: tuple[Any, ...]
    start: Any
    expected: Any
    actual: Any
    rule: str | None = field(default=None, kw_only=True)
    feedback: Feedback = field(default=Feedback(), kw_only=True, repr=False, compare=False)


def unverified(reason: str) -> Difference:
    """The difference for something that could not be checked, and so must not pass."""
    return Difference("wrong", UNVERIFIED, ABSENT, ABSENT, ABSENT, rule=reason)


def _as_json(value: Any) -> Any:
    if isinstance(value, (bytes, *LEAVES)):
        return ""  # `==` has compared it already
    if isinstance(value, Detailed) and not any(value.details.values()):
        return dict(value) if isinstance(value, dict) else list(value)  # type: ignore[call-overload]
    raise TypeError


def _have_same_json(a: Any, b: Any) -> bool:
    option = _ONLY_PLAIN_TYPES
    try:
        return orjson.dumps(a, _as_json, option) == orjson.dumps(b, _as_json, option)
    except TypeError:  # a key may be a number, or a subclass of `str` as SQLAlchemy's names are
        option |= orjson.OPT_NON_STR_KEYS
    data = orjson.dumps(a, _as_json, option)
    if data != orjson.dumps(b, _as_json, option):
        return False
    # The keys 1 and "1" are written alike, so a True under one could pass for a 1 under the other.
    has_booleans = b"true" in data or b"false" in data
    return not has_booleans or orjson.dumps(orjson.loads(data)) == data


def _identical(a: Any, b: Any) -> bool:
    """Sure equality, at C speed. `==` takes True for 1, and the JSON bytes do not."""
    try:
        if a != b:
            return False
        return _have_same_json(a, b)
    except Exception:  # not JSON, too deep, or an odd `__eq__`: the slow way decides
        return False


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
            for path, *values in self.walk((), start, expected, final, note_hidden=True)
        ]

    def kind(self, path: Path, start: Any, expected: Any, final: Any) -> Kind:
        if self.matches(start, final, path, start):
            return "missing"
        return "side_effect" if self.matches(expected, start, path, start) else "wrong"

    def matches(self, expected: Any, final: Any, path: Path = (), start: Any = ABSENT) -> bool:
        return next(self.walk(path, start, expected, final, note_hidden=False), None) is None

    def walk(
        self, path: Path, start: Any, expected: Any, final: Any, *, note_hidden: bool
    ) -> Iterator[_Comparison]:
        check_depth(path)
        if self.spec.ignored and (rule := self.spec.ignoring(path)):
            if note_hidden and not _equal_or_unreadable(expected, final, path):
                self.hidden[rule].append(path)
            return
        if type(expected) in SCALARS and type(final) in SCALARS:
            if leaf_identity(expected) != leaf_identity(final):
                yield path, opened(start, path), expected, final
            return
        expected = expected if expected is start else as_matcher(expected)
        start = opened(start, path)
        expected = opened(expected, path)
        final = opened(final, path)
        if isinstance(expected, NewRecords):
            expected = self.with_new_records(path, start, expected, final)
        if by := self.spec.key_field(path):
            start, expected, final = (
                by_key(value, by, path, self.spec) if isinstance(value, list) else value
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
            yield from self.walk(*part, note_hidden=note_hidden)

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
        ordered = not is_unordered(self.spec, path, start, expected, final)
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

    def _pair(self, path: Path, left: list[Any], right: list[Any], ordered: bool) -> pairing.Pairs:
        def fits(row: int, column: int) -> bool:
            a = left[row]
            b = right[column]
            return _identical(a, b) or self.matches(a, b, (*path, column))

        def identities(items: list[Any]) -> pairing.Identities:
            return lambda begin, end: [
                identity_of(self.spec, items[index], (*path, index)) for index in range(begin, end)
            ]

        if ordered:
            sizes = len(left), len(right)
            return pairing.in_order(sizes, fits, identities(left), identities(right))
        ours = identities(left)(0, len(left))
        pairs = pairing.by_identity(ours, identities(right)(0, len(right)))
        loose = {row: left[row] for row, identity in enumerate(ours) if identity is None}
        free = sorted(set(range(len(right))) - set(pairs.values())) if loose else []
        return pairs | pair_records(self.spec, (*path, 0), loose, {c: right[c] for c in free}, fits)

    def with_new_records(self, path: Path, start: Any, new: NewRecords, final: Any) -> Any:
        """The table that `new` stands for, with the keys that the run really generated."""
        if not isinstance(start, dict | list):
            start = [] if isinstance(final, list) else {}
        by = self.spec.key_field(path)
        if by and isinstance(start, list) and isinstance(final, list):
            start, final = (by_key(items, by, path, self.spec) for items in (start, final))
        kept = overlay(start, new.changes, self.spec, path)
        if isinstance(kept, list):
            tail = final[len(kept) :] if isinstance(final, list) else []
            fresh = dict(enumerate(tail, len(kept)))
        else:
            table = with_plain_keys(final) if isinstance(final, dict) else {}
            fresh = {
                key: record for key, record in table.items() if kept.get(key, ABSENT) is ABSENT
            }
        keys = list(fresh)

        def wanted(row: int, key: Any) -> Any:
            record = new.records[row]
            return record if isinstance(kept, list) else with_key(record, key, fresh.get(key))

        def fits(row: int, column: int) -> bool:
            key = keys[column]
            return self.matches(wanted(row, key), fresh[key], (*path, key))

        records = dict(enumerate(new.records))
        found = dict(enumerate(fresh.values()))
        pairs = pair_records(self.spec, (*path, "<new>"), records, found, fits)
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


def _equal_or_unreadable(expected: Any, final: Any, path: Path) -> bool:
    """Ignoring a path also excuses it from being comparable."""
    try:
        return Differ(Spec()).matches(expected, final, path)
    except (TypeError, ValueError):
        return True
