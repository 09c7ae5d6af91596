"""Store snapshots and expectations in graph state as plain JSON, and get the same back."""

import base64
import json
import math
import zlib
from collections.abc import Callable
from dataclasses import astuple
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from ..diff.paths import Path
from ..diff.values import (
    ABSENT,
    LEAVES,
    Bag,
    Digest,
    Hidden,
    check_depth,
    details_of,
    opened,
    with_details,
    with_plain_keys,
)
from .foreign import Equals, as_matcher, storable
from .matchers import Anything, Approx, NewRecords, Number, OneOf, Regex

TAG = "$type"


class NotStorable(TypeError):
    """The value holds code, such as a `Where`."""


def _time_text(value: time) -> str:
    """ISO form leaves out a named zone, which has no offset without a date."""
    return f"{value.isoformat()} {getattr(value.tzinfo, 'key', None) or ''}".strip()


def _read_time(text: str) -> time:
    clock, _, zone = text.partition(" ")
    value = time.fromisoformat(clock)
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


# The tag, the type, and how to take it apart and put it together. A datetime is also a date.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "absent": (type(ABSENT), lambda _: None, lambda _: ABSENT),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, _time_text, _read_time),
    "timedelta": (
        timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda p: timedelta(*p),
    ),
    "hidden": (Hidden, astuple, lambda parts: Hidden(*parts)),
    "digest": (Digest, astuple, lambda parts: Digest(*parts)),
    "bag": (Bag, list, Bag),
    "anything": (Anything, lambda _: None, lambda _: Anything()),
    "approx": (Approx, lambda m: [m.value, m.tolerance], lambda parts: Approx(*parts)),
    "number": (Number, vars, lambda bounds: Number(**bounds)),
    "regex": (Regex, lambda m: m.pattern, Regex),
    "one_of": (OneOf, lambda m: m.options, lambda options: OneOf(*options)),
    "new": (
        NewRecords,
        lambda m: [m.records, m.changes],
        lambda p: NewRecords(*p[0], changes=p[1]),
    ),
}


def encode(value: Any, path: Path = (), *, goal: bool = False) -> Any:
    """`value` as JSON data. In a `goal`, another library's matcher must not be taken for data."""
    check_depth(path)
    if goal and isinstance(matcher := as_matcher(value), Equals):
        value = storable(matcher)
    value = with_plain_keys(opened(value, path))
    kind = type(value)
    if kind in (str, bool, type(None)) or (kind is int and abs(value) < 2**53):
        return value
    if kind is float and math.isfinite(value):
        return value
    if details := details_of(value):
        bare = dict(value) if isinstance(value, dict) else kind(value)
        return {TAG: "detailed", "value": [encode(bare, path, goal=goal), encode(details, path)]}
    if isinstance(value, list) and kind is not Bag:
        return [encode(item, (*path, index), goal=goal) for index, item in enumerate(value)]
    if isinstance(value, dict):
        items = {
            key: item if type(item) is str else encode(item, (*path, key), goal=goal)
            for key, item in value.items()
        }
        if all(type(key) is str and key != TAG for key in value):
            return items
        return {TAG: "pairs", "value": [[encode(key, path), v] for key, v in items.items()]}
    for tag, (wanted, take_apart, _) in _CODECS.items():
        if isinstance(value, wanted) and (kind is wanted or wanted in LEAVES or wanted is datetime):
            return {TAG: tag, "value": encode(take_apart(value), path, goal=goal)}
    raise NotStorable(f"{value!r} holds code, so it cannot be stored in a checkpoint.")


def decode(data: Any) -> Any:
    """The value that `encode` was given, as dicts, lists and leaves."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: decode(item) for key, item in data.items()}
    value = decode(data["value"])
    if data[TAG] == "pairs":
        return {_hashable(key): item for key, item in value}
    if data[TAG] == "detailed":
        return with_details(*value)
    return _CODECS[data[TAG]][2](value)


def _hashable(key: Any) -> Any:
    if isinstance(key, list):
        return (frozenset if isinstance(key, Bag) else tuple)(map(_hashable, key))
    return key


def pack(value: Any, *, goal: bool = False) -> str:
    """Compressed text, which costs nothing to copy and little to store."""
    text = json.dumps(encode(value, goal=goal), separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def unpack(packed: str) -> Any:
    return decode(json.loads(zlib.decompress(base64.b64decode(packed))))
