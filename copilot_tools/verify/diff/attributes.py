"""Find the data that a Python object holds, wherever it keeps it."""

import inspect
import sys
from collections import Counter, OrderedDict, UserList, defaultdict, deque
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from re import Pattern
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from .paths import Path, show_path

# These differ between two runs that said the same thing.
_MESSAGE_BOOKKEEPING = {"id", "response_metadata", "usage_metadata"}
_CONTAINERS = (dict, list, set, deque, defaultdict, Counter, OrderedDict, bytearray)


def declared_data(value: Any, path: Path) -> dict[str, Any]:
    """What an object presents as its data: its fields, or the state that it would pickle."""
    if isinstance(value, BaseMessage):
        return {name: item for name, item in value if name not in _MESSAGE_BOOKKEEPING}
    if isinstance(value, BaseModel):
        return {**dict(value), **(value.__pydantic_private__ or {})}
    # `class Shop: orders = {}` keeps its data on the class.
    on_class = {
        name: item
        for owner in reversed(type(value).__mro__)
        for name, item in vars(owner).items()
        if _is_shared_container(name, item)
    }
    if is_dataclass(value):
        declared = {field.name: getattr(value, field.name) for field in fields(value)}
        return on_class | getattr(value, "__dict__", {}) | declared
    # Objects that keep something out of Python's sight, such as open files and connections,
    # refuse to give their state for pickling.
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


def _is_shared_container(name: str, item: Any) -> bool:
    return isinstance(item, dict | list | set) and not name.startswith("_")


def instance_data(value: Any) -> dict[str, Any]:
    """The attributes in an object's `__dict__` and slots, whatever its `__getstate__` says."""
    own = getattr(value, "__dict__", {})
    found = {} if own is value else dict(own)
    for name in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    # A library's private attributes are its caches and indexes.
    private = "_" if _is_library(type(value).__module__) else "__"
    return {name: item for name, item in found.items() if not str(name).startswith(private)}


def container_data(value: Any) -> dict[str, Any]:
    """A container's attributes, apart from those in which it keeps its items."""
    readers = (getattr(type(value), name, None) for name in ("__getitem__", "__iter__"))
    used = {name for f in readers if inspect.isfunction(f) for name in f.__code__.co_names}
    return {
        name: item
        for name, item in instance_data(value).items()
        if name not in used or not isinstance(item, (Mapping, *_CONTAINERS, tuple))
    }


class Unreadable(NamedTuple):
    """Stands for a library's object on a class, such as a client, which is not looked into."""

    kind: type


def class_data(kind: type, *, has_instances: bool) -> dict[str, Any]:
    """The data that a class and its bases hold, beyond what `declared_data` gives each instance."""
    found: dict[str, Any] = {}
    defaults = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    is_plain = not issubclass(kind, BaseModel | Mapping | Set | list | tuple | deque | UserList)
    for owner in reversed(kind.__mro__[:-1]):
        if (
            _is_standard(owner)
            or owner.__module__.startswith("pydantic")
            or issubclass(owner, Enum)
        ):
            continue
        skipped = ("_",) if _is_library(owner.__module__) else ("__", "_abc_", "model_")
        for name, item in vars(owner).items():
            is_code = callable(item) or hasattr(type(item), "__get__") or isinstance(item, Pattern)
            if is_code or name.startswith(skipped) or name in defaults:
                continue
            if is_plain and has_instances and _is_shared_container(name, item):
                continue
            is_foreign = _is_library(type(item).__module__) and not _is_standard(type(item))
            found[name] = Unreadable(type(item)) if is_foreign else item
    return found


def _is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


@cache
def _slots(kind: type) -> list[str]:
    members = (item for owner in kind.__mro__[:-1] for item in vars(owner).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


@cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
