"""Store a call's arguments so that another process sends exactly what was checked.

They may be 90 levels deep. A time keeps its offset, and not its zone's name. A dataclass, a model,
an enum, a path, a set or a tuple needs its annotation. A value that would not come back equal
raises a `SetupError`.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter

from ..._errors import SetupError
from ..._refused import Refused
from ...verify.diff.paths import Path
from ...verify.diff.values import LEAVES, MAX_DEPTH, SCALARS, opened
from ...verify.expect.encoding import pack, unpack

DEEPEST = MAX_DEPTH - 10
"""How many levels an argument may have. The rest are for the path that leads to it."""


class Arguments:
    """The arguments of one effect. Their annotations turn stored data back into objects."""

    def __init__(self, effect: str, annotations: Mapping[str, Any]) -> None:
        self._effect = effect
        self._annotations = annotations

    def stored(self, values: Mapping[str, Any]) -> tuple[str, dict[str, list[list[str]]]]:
        """The values as text, and for each that is an object, the fields set in its models."""
        data = {}
        objects = {}
        for name, value in values.items():
            try:
                data[name] = _as_data(value, (name,))
            except TypeError:
                raise self._unstorable(name, value) from None
            if not _is_data(value, (list,)) and self._comes_back(name, data[name], value):
                objects[name] = [sorted(model.model_fields_set) for model in _models_in(value)]
            elif not is_plain_data(value):
                raise self._unstorable(name, value)
        return pack(data), objects

    def restored(self, text: str, objects: Mapping[str, list[list[str]]]) -> dict[str, Any]:
        """The values that `stored` was given. A tuple with no annotation comes back as a list."""
        values: dict[str, Any] = unpack(text)
        for name, fields_set in objects.items():
            values[name] = self._as_object(name, values[name])
            # Or `exclude_unset` would send each default, as if the caller had asked for it.
            for model, names in zip(_models_in(values[name]), fields_set, strict=True):
                model.model_fields_set.intersection_update(names)
        return values

    def _comes_back(self, name: str, data: Any, value: Any) -> bool:
        with suppress(Exception):  # pydantic does not know the type, or it has an odd `==`
            return bool(self._as_object(name, unpack(pack(data))) == value)
        return False

    def _as_object(self, name: str, data: Any) -> Any:
        return TypeAdapter(self._annotations.get(name, Any)).validate_python(data, by_name=True)

    def _unstorable(self, name: str, value: Any) -> SetupError:
        return SetupError(
            f"The argument {name!r} of {self._effect} is a {type(value).__name__}, which would not "
            "come back unchanged from being stored until the call is sent. Pass plain data, or an "
            "object of just the annotated class, whose validators change nothing. Let the effect "
            "find a client or a secret for itself."
        )


def _models_in(value: Any) -> Iterator[BaseModel]:
    if isinstance(value, BaseModel):
        yield value
        value = dict(value)
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _models_in(item)


def is_plain_data(value: Any) -> bool:
    return _is_data(value, (list, tuple))


def _is_data(value: Any, sequences: tuple[type, ...]) -> bool:
    if type(value) is dict:
        return SCALARS.issuperset(map(type, value)) and _is_data([*value.values()], sequences)
    if type(value) in sequences:
        return all(_is_data(item, sequences) for item in value)
    return type(value) in SCALARS or isinstance(value, LEAVES)


def _as_data(value: Any, path: Path) -> Any:
    """A copy as dicts, lists and leaves."""
    if len(path) > DEEPEST:
        raise Refused(f"This call is refused: {path[0]} is over {DEEPEST} levels deep.")
    value = opened(value, path)
    if isinstance(value, dict):
        return {key: _as_data(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_data(item, (*path, index)) for index, item in enumerate(value)]
    return value
