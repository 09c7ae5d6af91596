"""Say whether two runs made the same changes, apart from new keys, clocks and what is ignored.

A signature has an outline of each change, in which times and possible keys are left blank, and the
details that fill those blanks. Outlines must be equal. Details are compared pair by pair, since
only a pair can show that a number has moved with a key, or a time with the clock.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Context, Decimal
from typing import Any, NamedTuple, Self, TypeAlias
from uuid import UUID

from ..diff.paths import Path
from ..diff.values import ABSENT
from .clocks import TIME_IN_TEXT, Moment, Period, is_round

UUID_TEXT = r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}"
_IN_TEXT = re.compile(rf"({TIME_IN_TEXT})|\b({UUID_TEXT})\b|(?<![^\W_])(\d+)(?![^\W_])")
_LABEL = re.compile(r"(?i)([a-z]+)(?:(?: is)?[ _](?:number|no\.?|id)(?: is)?)?[-_/:#= ]+$")
"""The word by which a text names the number that follows, as in "refund no. 12"."""
_ANY_TABLE = ("ref", "reference", "row", "record")
_EXACT = Context(prec=1000)

Fields: TypeAlias = Mapping[str, tuple[Any, Any]]
"""The value before and the value after, for a change's key and for each field that it changes."""
Detail: TypeAlias = dict[str, Any]


def fingerprint(value: Any) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


class Item(NamedTuple):
    """One change. Its outline is empty if all of it is ignored."""

    outline: str = ""
    details: Sequence[Detail] = ()


class Signature(NamedTuple):
    """All changes of one run. It holds times and digests, and no other value."""

    items: Sequence[Item]
    period: Period
    calls: int = 0
    """How many of the last items are calls, whose order counts."""

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        items = [Item(*item) for item in stored["items"]]
        return cls(items, Period(*stored["period"]), stored["calls"])

    def save(self) -> dict[str, Any]:
        items = [[item.outline, list(item.details)] for item in self.items]
        return {"items": items, "period": list(self.period), "calls": self.calls}

    def matches(self, other: "Signature") -> bool:
        return not any(self.unmatched(other))

    def unmatched(self, other: "Signature") -> tuple[list[int], list[int]]:
        """The positions of this one's items that the other lacks, and the other way round."""
        theirs = defaultdict[str, deque[int]](deque)
        for position, item in enumerate(other.items):
            theirs[item.outline].append(position)
        theirs.pop("", None)
        own = []
        twins_of_calls = []
        for position, item in enumerate(self.items):
            alike = theirs[item.outline]
            twins = (n for n in alike if self._has_same_details(item, other, other.items[n]))
            if (twin := next(twins, None)) is not None:
                alike.remove(twin)
                twins_of_calls += [twin] if position in self._call_positions() else []
            elif item.outline:
                own.append(position)
        others = sorted(position for left in theirs.values() for position in left)
        if not own and not others and twins_of_calls != sorted(twins_of_calls):
            return list(self._call_positions()), list(other._call_positions())
        return own, others

    def _call_positions(self) -> range:
        return range(len(self.items) - self.calls, len(self.items))

    def _has_same_details(self, item: Item, other: "Signature", twin: Item) -> bool:
        pairs = zip(item.details, twin.details, strict=True)
        return all(self._is_same(own, other.period, theirs) for own, theirs in pairs)

    def _is_same(self, own: Detail, period: Period, theirs: Detail) -> bool:
        if own["exact"] == theirs["exact"]:
            return True
        if "time" in own and "time" in theirs:
            are_chosen = is_round(own["time"]) and is_round(theirs["time"])
            return not are_chosen and self.period.explains(theirs["time"] - own["time"], period)
        return not set(own.get("rows", ())).isdisjoint(theirs.get("rows", ()))


class Signer:
    """Makes the items of one signature."""

    def __init__(self, period: Period, is_ignored: Callable[[Path], bool]) -> None:
        self.period = period
        self.is_ignored = is_ignored
        self._nouns: dict[str, set[str]] = {}
        self._new_rows = defaultdict[str, list[tuple[str, str]]](list)

    def expect_new_keys(self, tables: Collection[str]) -> None:
        """Name the tables in which keys were generated, before any change is signed."""
        for table in tables:
            name = table.rpartition(".")[2]
            self._nouns[table] = set(map(_noun, [name, name.rpartition("_")[2], *_ANY_TABLE]))

    def add_new_key(self, table: str, key: Any, outline: str) -> None:
        """Say that this key was generated for the row with this outline."""
        self._new_rows[_key_text(key)].append((table, outline))

    def sign(self, path: Path, fields: Fields) -> Item:
        """The item for a change of the record at `path`, which ends with its key."""
        details: list[Detail] = []
        outline: list[tuple[Any, ...]] = []
        for name, (before, after) in sorted(fields.items()):
            here = (*path, name)
            old = self._outline(before, here, None)
            if before is not ABSENT and old == self._outline(after, here, None):
                outline.append((name, old))  # a key, or only what is ignored has changed
                continue
            new = self._outline(after, here, details)
            if before is not ABSENT and before is not None and self.period.moment_in(after):
                # Someone else's write moves a clock too, and that alone is no other change.
                details[-1]["exact"] = fingerprint([old, details[-1]["exact"]])
                old = "<time>"
            outline.append((name, old, new))
        return Item(fingerprint([path[:-1], outline]), details)

    def _outline(self, value: Any, path: Path, details: list[Detail] | None) -> Any:
        """The value in one spelling. With `details`, its blanks go there."""
        if isinstance(value, dict):
            kept = sorted((key for key in value if not self.is_ignored((*path, key))), key=ascii)
            return {key: self._outline(value[key], (*path, key), details) for key in kept}
        if isinstance(value, list | tuple):
            return [self._outline(item, (*path, n), details) for n, item in enumerate(value)]
        if details is not None and (blanked := self._blanked(value, path, details)):
            return blanked
        if type(value) in (int, float, Decimal):
            return _EXACT.normalize(Decimal(repr(value) if type(value) is float else value))
        return value

    def _blanked(self, value: Any, path: Path, details: list[Detail]) -> Any:
        """What stands for a value that has blanks, or else `None`."""
        if moment := self.period.moment_in(value):
            details.append(_of_time(moment))
            return ("<time>", moment.has_zone)
        name = next(key for key in reversed(path) if isinstance(key, str))
        tables = self._tables_meant_by(name)
        if isinstance(value, UUID) or (type(value) is int and tables):
            details.append(self._of_key(value, tables if type(value) is int else self._nouns))
            return ("<key>",)
        if not isinstance(value, str):
            return None

        def blank(found: re.Match[str]) -> str:
            if moment := self.period.moment_in(found[1]):
                details.append(_of_time(moment))
            elif found[2]:
                details.append(self._of_key(found[0], self._nouns))
            else:
                label = _LABEL.search(value, max(0, found.start() - 60), found.start())
                named = self._tables_meant_by(label[1]) if label else []
                details.append(self._of_key(found[0], [*tables, *named]))
            return "\0"

        count = len(details)
        return (_IN_TEXT.sub(blank, value), len(details) - count)

    def _tables_meant_by(self, name: str) -> list[str]:
        """A bare number counts as a new key only under a name such as `refund_id`."""
        meant = _noun(re.sub(r"_(ids?|keys?|no|number)$|I[Dd]s?$", "", name))
        return [table for table, nouns in self._nouns.items() if meant in nouns]

    def _of_key(self, key: Any, tables: Collection[str]) -> Detail:
        found = self._new_rows.get(_key_text(key), ())
        rows = [outline for table, outline in found if table in tables]
        return {"exact": fingerprint(str(key))} | ({"rows": rows} if rows else {})


def _of_time(moment: Moment) -> Detail:
    detail: Detail = {"exact": fingerprint(moment.seconds)}
    return detail | ({"time": moment.seconds} if moment.may_follow_clock else {})


def _key_text(key: Any) -> str:
    return str(key).replace("-", "").lower() if re.fullmatch(UUID_TEXT, str(key)) else str(key)


def _noun(name: str) -> str:
    """The same for `refunds` and `refund`, and for `entries` and `entry`."""
    return re.sub(r"(ies|es|s|y|e)$", "", name.lower().replace("_", "")) or name
