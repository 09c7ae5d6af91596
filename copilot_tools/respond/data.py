"""The plain data that a workflow's steps read and write, with no number changed."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Set
from dataclasses import fields, is_dataclass
from decimal import Decimal
from numbers import Number
from typing import Any
from uuid import uuid4

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from .._documents import exact_number

_STORABLE = range(-(2**63), 2**64)


def read_json(text: str, parse_float: Callable[[str], Any] = exact_number) -> Any:
    """A number that a float, or a checkpoint's 64 bits, cannot hold becomes a `Decimal`."""

    def parse_int(digits: str) -> int | Decimal:
        return number if (number := int(digits)) in _STORABLE else Decimal(digits)

    return json.loads(text, parse_float=parse_float, parse_int=parse_int)


def write_json(value: Any, separators: tuple[str, str] | None = None) -> str:
    """JSON in which a `Decimal` is a number, with all of its digits."""
    mark = uuid4().hex

    def convert(item: Any) -> Any:
        return f"{mark}{item}" if isinstance(item, Decimal) else to_jsonable_python(item)

    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, default=convert, separators=separators
    )
    return re.sub(f'"{mark}([^"]*)"', r"\1", text)


def as_data(value: Any) -> Any:
    """The value as JSON data, except that a number such as a `Decimal` does not become text."""
    if hasattr(type(value), "tolist"):  # arrays and their scalars
        value = value.tolist()
    if isinstance(value, Number) and not isinstance(value, int | float):
        return value
    if isinstance(value, BaseModel):
        return _of_model(value)
    if is_dataclass(type(value)):
        return {field.name: as_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {as_key(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set | deque):
        return [as_data(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    # The round trip turns a subclass of `str` or `float` into the plain type.
    return json.loads(to_json(value, serialize_unknown=True))


def _of_model(model: BaseModel) -> Any:
    """Its own serializers decide, but its JSON form has a decimal as text, and a NaN as null."""

    def merged(data: Any, exact: Any) -> Any:
        if isinstance(data, dict) and isinstance(exact, dict) and len(data) == len(exact):
            return dict(zip(data, map(merged, data.values(), exact.values()), strict=True))
        if isinstance(data, list) and isinstance(exact, list | tuple) and len(data) == len(exact):
            return list(map(merged, data, exact))
        is_lost = isinstance(exact, Decimal) and data == str(exact)
        return exact if is_lost or (isinstance(exact, float) and data is None) else data

    return merged(to_jsonable_python(model, serialize_unknown=True), model.model_dump())


def as_key(key: Any) -> str:
    return key if type(key) is str else next(iter(to_jsonable_python({key: None})))
