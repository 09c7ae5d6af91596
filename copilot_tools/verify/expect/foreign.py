"""Other libraries' matchers, which work by `==`: `mock.ANY`, `pytest.approx`, dirty-equals."""

import copy
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from inspect import isfunction
from typing import Any

from pydantic import BaseModel

from ..diff.values import LEAVES, SCALARS, Expectation
from .matchers import Anything, Approx, Matcher

_LIBRARIES = (
    "unittest.mock",
    "mock.",
    "_pytest.",
    "dirty_equals.",
    "pytest_unordered",
    "hamcrest.",
)
_DATA = (Expectation, Mapping, Sequence, Set, int, float, *LEAVES)


@dataclass(frozen=True, eq=False)
class Equals(Matcher):
    """Matches whatever `other` says that it equals."""

    other: Any

    def matches(self, value: Any) -> bool:
        return bool(self.other == value)

    def __repr__(self) -> str:
        return repr(self.other)


def as_matcher(value: Any) -> Any:
    """A value of an expectation, as a `Matcher` if it is another library's, or else as it is."""
    kind: Any = type(value)
    if kind in SCALARS or kind is dict or kind.__eq__ in (object.__eq__, BaseModel.__eq__):
        return value
    if kind.__module__.startswith(_LIBRARIES):
        return Equals(value)
    if isinstance(value, _DATA) or hasattr(kind, "tolist") or _has_generated_eq(kind):
        return value
    # Data equals a copy of itself and no stranger. A matcher fails one of these two.
    with suppress(Exception):
        if value == object():
            return Equals(value)
    try:
        twin = copy.copy(value)
    except Exception:
        return value
    with suppress(Exception):
        if value == twin:
            return value
    return Equals(value)


def _has_generated_eq(kind: Any) -> bool:
    has_fields = is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    return has_fields and isfunction(kind.__eq__) and kind.__eq__.__code__.co_filename[0] == "<"


def storable(matcher: Equals) -> Matcher:
    """Our own matcher of the same meaning, where there is one, since only ours can be stored."""
    name = type(matcher.other).__name__
    if name == "_ANY":
        return Anything()
    if name in ("ApproxScalar", "ApproxDecimal") and not matcher.other.nan_ok:
        return Approx(matcher.other.expected, matcher.other.tolerance)
    return matcher
