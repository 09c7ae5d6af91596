"""What counts as data, and how any Python value is seen as dicts, lists and leaves."""

import logging
import threading
from collections import UserList, deque
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final
from uuid import UUID

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from .paths import Path, show_path

MAX_DEPTH = 100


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


class Expectation:
    """Stands in for a value in an expected state."""


class Bag(list[Any]):
    """Items with no order: a set, or a table with no key."""


SCALARS = frozenset({str, int, float, bool, type(None), bytes})
LEAVES = (Decimal, date, time, timedelta, UUID, Fraction, complex)
_MACHINERY = (
    *(FunctionType, BuiltinFunctionType, MethodType, ModuleType, type, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event),
)
# These differ between two runs that said the same thing.
_MESSAGE_BOOKKEEPING = {"id", "response_metadata", "usage_metadata"}


def opened(value: Any, path: Path = ()) -> Any:
    """One level of `value` as a dict, a list or a leaf. What it holds is not copied."""
    kind = type(value)
    if kind in SCALARS or kind is dict or kind is list or kind is Bag or value is ABSENT:
        return value
    if isinstance(value, (*LEAVES, Expectation)):
        return value
    if isinstance(value, Enum):
        return opened(value.value, path)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque | range | UserList):
        return list(value)
    if isinstance(value, Set):
        return Bag(sorted(value, key=repr))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | PurePath):
        return str(value)
    if hasattr(kind, "tolist"):  # arrays and their scalars
        return opened(value.tolist(), path)
    if isinstance(value, int | float):
        return value.real
    if isinstance(value, _MACHINERY):
        return f"<{getattr(value, '__qualname__', kind.__name__)}>"
    return _attributes(value, path)


def _attributes(value: Any, path: Path) -> dict[str, Any]:
    if isinstance(value, BaseMessage):
        return {name: item for name, item in value if name not in _MESSAGE_BOOKKEEPING}
    if isinstance(value, BaseModel):
        return {**dict(value), **(value.__pydantic_private__ or {})}
    # `class Shop: orders = {}` keeps its data on the class.
    on_class = {
        name: item
        for owner in reversed(type(value).__mro__)
        for name, item in vars(owner).items()
        if isinstance(item, dict | list | set) and not name.startswith("_")
    }
    if is_dataclass(value):
        declared = {field.name: getattr(value, field.name) for field in fields(value)}
        return on_class | getattr(value, "__dict__", {}) | declared
    # Copying and pickling rely on this state, so it is all that the object holds. Objects that
    # keep something out of Python's sight, such as open files and connections, refuse to give it.
    try:
        reduced: Any = object.__reduce_ex__(value, 2)
        arguments, state = reduced[1:3]
        if arguments != (type(value),):
            raise TypeError
    except (TypeError, ValueError):
        raise TypeError(
            f"Cannot compare the {type(value).__name__} at {show_path(path)}. "
            "Pass a function that returns the data which you want compared."
        ) from None
    parts = state if isinstance(state, tuple) else (state,)
    if all(part is None or isinstance(part, dict) for part in parts):
        return on_class | {name: item for part in parts for name, item in (part or {}).items()}
    return {"state": state}


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"The state has a cycle, or is nested more than {MAX_DEPTH} levels deep, "
            f"under {show_path(path[:6])}."
        )


def plain(value: Any, path: Path = ()) -> Any:
    """A deep copy as dicts, lists and leaves, sharing nothing mutable with `value`."""
    check_depth(path)
    value = opened(value, path)
    if isinstance(value, dict):
        # Copied in one step first, since other workers may be adding keys.
        return {
            key: item if type(item) in SCALARS else plain(item, (*path, key))
            for key, item in value.copy().items()
        }
    if isinstance(value, list):
        return type(value)(
            item if type(item) in SCALARS else plain(item, (*path, index))
            for index, item in enumerate(value[:])
        )
    return value


def leaf_identity(value: Any) -> Any:
    """A hashable that is equal for leaves which count as the same."""
    if isinstance(value, bool):
        return ("bool", value)
    if isinstance(value, float):
        # By its digits, so that 19.99 is the Decimal that a database gives back.
        value = Decimal(value if value.is_integer() else repr(value))
    if isinstance(value, Decimal) and value.is_nan():
        return ("nan",)
    return value
