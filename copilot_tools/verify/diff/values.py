"""What counts as data, and how any Python value is seen as dicts, lists and leaves.

- Numbers compare by value, and NaN equals NaN. A tuple is a list. An enum is its value, as a key
  too. The order of an `OrderedDict` counts.
- Objects compare by their attributes, whatever their class. Functions and locks hold no data.
- An attribute of a dict or list subclass, one that `__getstate__` leaves out, and data on a class
  (under `<classes>`) must stay as they were. One that cannot be read must be ignored.
- The private attributes of an installed library's classes are not compared, nor are attributes of
  strings, numbers and keys.
- Messages compare without their `id`, `response_metadata` and `usage_metadata`.
"""

import logging
import threading
from collections import Counter, OrderedDict, UserList, defaultdict, deque
from collections.abc import Mapping, Set
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, is_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Final
from uuid import UUID

from langchain_core.messages import BaseMessage
from pydantic import AnyUrl, BaseModel

from .attributes import Unreadable, class_data, container_data, declared_data, instance_data
from .paths import Path, show_path

MAX_DEPTH = 100
ATTRIBUTES = "<attributes>"
CLASSES = "<classes>"
ORDER = "<order>"
UNREAD = "<unread>"


class _Absent(Enum):
    ABSENT = "absent"

    def __repr__(self) -> str:
        return "ABSENT"

    __str__ = __repr__


ABSENT: Final = _Absent.ABSENT
"""Stands for a key or item that is not there. In an expectation it asks for a deletion.

>>> from copilot_tools import verify_state
>>> verify_state(start={"A17": "paid"}, final={}, changes={"A17": ABSENT}).passed
True
"""


class Source:
    """Stands for data that is elsewhere, as a world does. Its attributes say nothing of that."""


class Expectation:
    """Stands in for a value in an expected state."""


@dataclass(frozen=True)
class Hidden(Expectation):
    """Stands in for a redacted value in a checkpoint, which keeps only a salted digest of it."""

    salt: str
    digest: str
    length: int
    is_text: bool


@dataclass(frozen=True, repr=False)
class Digest(Expectation):
    """Stands in for a file's text in a checkpoint."""

    digest: str
    size: int

    def __repr__(self) -> str:
        return f"(text {self.digest[:6]} of {self.size:,} bytes, not stored)"


class Detailed:
    """A dict or a list with details beside its items, such as a folder's file modes.

    An expectation need not mention details. Those that it leaves out must stay as they were.
    """

    details: Mapping[str, Any] = MappingProxyType({})


class DetailedDict(dict[Any, Any], Detailed):
    """A dict with details."""


class DetailedList(list[Any], Detailed):
    """A list with details."""


class Bag(DetailedList):
    """Items with no order: a set, or a table with no key."""


SCALARS = frozenset({str, int, float, bool, type(None), bytes})
LEAVES = (Decimal, date, time, timedelta, UUID, Fraction, complex)
_OPEN = SCALARS | {dict, list, Bag, DetailedDict, DetailedList, Decimal, _Absent}
_BARE_CONTAINERS = frozenset({tuple, set, frozenset, deque, range, defaultdict})
_MACHINERY = (
    *(FunctionType, BuiltinFunctionType, MethodType, ModuleType, type, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event),
)
# An attribute may lead back to its owner.
_reading_extras = ContextVar("reading_extras", default=frozenset[int]())
# During a snapshot: each class met and whether it has an instance, and the class being read.
_classes_met: ContextVar[dict[type, bool] | None] = ContextVar("classes_met", default=None)
_reading_class: ContextVar[type | None] = ContextVar("reading_class", default=None)


def details_of(value: Any) -> Mapping[str, Any]:
    """The details of an opened value. Most have none."""
    return value.details if isinstance(value, Detailed) else Detailed.details


def with_details(items: Any, details: Mapping[str, Any]) -> Any:
    """A dict or a list as one that carries `details`, if there are any."""
    if not details:
        return items
    kind = DetailedDict if isinstance(items, dict) else Bag if type(items) is Bag else DetailedList
    carrier = kind(items)
    carrier.details = details
    return carrier


def opened(value: Any, path: Path = ()) -> Any:
    """One level of `value` as a dict, a list or a leaf. What it holds is not copied."""
    kind = type(value)
    if kind in _OPEN:
        return value
    if isinstance(value, Enum):
        return opened(value.value, path)
    if isinstance(value, (*LEAVES, Expectation)):
        return Decimal(value) if isinstance(value, Decimal) else value
    if isinstance(value, Source):
        raise TypeError(
            f"{show_path(path)} is a {kind.__name__}, and a world cannot be inside another. To "
            "watch several, give a function that returns their snapshots."
        )
    if (met := _classes_met.get()) is not None:
        met[kind] = True
        if isinstance(value, type):
            met.setdefault(value, False)
    if isinstance(value, _reading_class.get() or ()):  # a registry; instances are read elsewhere
        return f"<{kind.__name__}>"
    if isinstance(value, Mapping | list | tuple | deque | range | UserList | Set):
        return _container(value, path)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | PurePath | AnyUrl):
        return str(value)
    if isinstance(value, _MACHINERY):
        return f"<{getattr(value, '__qualname__', kind.__name__)}>"
    if hasattr(kind, "tolist"):  # arrays and their scalars
        return opened(value.tolist(), path)
    if isinstance(value, int | float):
        return value.real
    return _object(value, path)


def _container(value: Any, path: Path) -> Any:
    items: Any
    if isinstance(value, Mapping):
        _refuse_repeated_keys(value, path)
        items = dict(value)
    else:
        items = Bag(sorted(value, key=repr)) if isinstance(value, Set) else list(value)
    if type(value) in _BARE_CONTAINERS:
        return items
    order = {ORDER: list(with_plain_keys(items))} if isinstance(value, OrderedDict) else {}
    return with_details(items, _extras(value, container_data(value), path) | order)


def _refuse_repeated_keys(value: Mapping[Any, Any], path: Path) -> None:
    """A row of a join can have two columns of one name, and a dict would keep only the last."""
    if isinstance(value, dict):
        return
    for key, count in Counter(iter(value)).items():
        if count > 1:
            raise TypeError(
                f"Cannot compare the {type(value).__name__} at {show_path(path)}, which has the "
                f"key {key!r} more than once. Give each value a name of its own."
            )


def _object(value: Any, path: Path) -> Any:
    data = declared_data(value, path)
    if isinstance(value, BaseMessage):
        return data
    own = instance_data(value)
    details = _extras(value, {k: v for k, v in own.items() if not _is_among(data, k, v)}, path)
    is_record = is_dataclass(value) or isinstance(value, BaseModel)
    return data if is_record and not any(details.values()) else with_details(data, details)


def _is_among(data: Mapping[str, Any], name: str, item: Any) -> bool:
    """Whether an attribute is in an object's declared data, which may copy, rename or wrap it."""
    if data.get(name, ABSENT) is item:
        return True
    groups = [data, *(part for part in data.values() if type(part) is dict and name in part)]
    with suppress(Exception):  # an odd `==`
        if any(group.get(name, ABSENT) == item for group in groups):
            return True
    return isinstance(item, dict | list | set) and any(part is item for part in data.values())


def _extras(owner: Any, attributes: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Details for attributes that their owner does not present as data, and may not be readable."""
    reading = _reading_extras.get()
    if id(owner) in reading:
        return {}
    details: dict[str, Any] = {ATTRIBUTES: {}}
    token = _reading_extras.set(reading | {id(owner)})
    try:
        for name, item in attributes.items():
            kind = item.kind if isinstance(item, Unreadable) else type(item)
            with suppress(TypeError, ValueError):
                if kind is type(item):
                    details[ATTRIBUTES][name] = plain(item, (*path, name))
                    continue
            details.setdefault(UNREAD, {})[name] = kind.__name__
    finally:
        _reading_extras.reset(token)
    return details


def check_depth(path: Path) -> None:
    """Raise if a walk has gone too deep."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"The state has a cycle, or is nested more than {MAX_DEPTH} levels deep, "
            f"under {show_path(path[:6])}."
        )


def plain(value: Any, path: Path = ()) -> Any:
    """A deep copy as dicts, lists and leaves, sharing nothing mutable with `value`."""
    check_depth(path)
    value = opened(value, path)
    copy: Any
    if isinstance(value, dict):
        # Copied in one step first, since other workers may be adding keys.
        copy = {
            key: item if type(item) in SCALARS else plain(item, (*path, key))
            for key, item in value.copy().items()
        }
    elif isinstance(value, list):
        copy = type(value)(
            item if type(item) in SCALARS else plain(item, (*path, index))
            for index, item in enumerate(value[:])
        )
    else:
        return value
    return with_details(copy, value.details) if isinstance(value, Detailed) else copy


def snapshot_of(value: Any) -> Any:
    """`plain(value)`, with the data on the classes of all its objects as details, once for each."""
    return copy_context().run(_snapshot, value)


def _snapshot(value: Any) -> Any:
    met: dict[type, bool] = {}
    _classes_met.set(met)
    copy = plain(value)
    if not isinstance(copy, dict | list):
        return copy
    details = dict(details_of(copy))
    classes = dict[str, Any]()
    read = set[type]()
    while unread := [kind for kind in met if kind not in read]:  # a class's data may bring more
        for kind in unread:
            read.add(kind)
            _reading_class.set(kind)
            found = _extras(kind, class_data(kind, has_instances=met[kind]), ())
            if kind is type(value):  # the world's own class: its data goes by its plain name
                details |= {name: data | details.get(name, {}) for name, data in found.items()}
            elif any(found.values()):
                name = kind.__name__ + (f" {len(classes)}" if kind.__name__ in classes else "")
                classes[name] = with_details(found.pop(ATTRIBUTES), found)
    return with_details(copy, details | ({CLASSES: classes} if classes else {}))


def with_plain_keys(value: Any) -> Any:
    """An opened value with keys that a checkpoint gives back unchanged: an enum is its value."""
    if not isinstance(value, dict) or SCALARS.issuperset(map(type, value)):
        return value
    is_text = all(issubclass(t, str) and not issubclass(t, Enum) for t in set(map(type, value)))
    renamed = dict(zip(map(str if is_text else _plain_key, value), value.values(), strict=True))
    if len(renamed) < len(value):  # such as both `Status.PAID` and "paid"
        renamed = {k if type(k) in SCALARS else repr(k): item for k, item in value.items()}
    return with_details(renamed, details_of(value)) if len(renamed) == len(value) else value


def _plain_key(key: Any) -> Any:
    try:
        key = opened(key)
    except TypeError:
        return key
    if isinstance(key, dict):
        key = list(key.items())
    if isinstance(key, list):
        return (frozenset if isinstance(key, Bag) else tuple)(map(_plain_key, key))
    return key


def leaf_identity(value: Any) -> Any:
    """A hashable that is equal for leaves which count as the same."""
    if type(value) in (str, int):
        return value
    if isinstance(value, bool):
        return ("bool", value)
    if isinstance(value, float):
        # By its digits, so that 19.99 is the Decimal that a database gives back.
        value = Decimal(value if value.is_integer() else repr(value))
    if isinstance(value, Decimal) and value.is_nan():
        return ("nan",)
    # Python's own `==` overlooks which of two repeated hours it is, and a time of day's zone.
    if isinstance(value, datetime) and value.tzinfo:
        with suppress(OverflowError, ValueError):
            return value.astimezone(UTC)
    if isinstance(value, time) and value.tzinfo and value.utcoffset() is None:
        return ("time", value.replace(tzinfo=None), str(value.tzinfo))
    return value
