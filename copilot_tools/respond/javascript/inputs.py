"""Turn the variables that an expression reads into JSON, with no number changed on the way.

- A whole number past 2^53 is a `BigInt`, which cannot be mixed with plain numbers.
- A `Decimal` that a float can hold is a number. A result with a rounding error takes Failure,
  unless it is rounded with `toFixed`.
- A decimal with more digits is an object that can be returned, put in a text or compared with
  `===`. Arithmetic on it needs `parseFloat` or `toFixed`.
- NaN and the infinities are themselves, and cannot be returned outside a text.
"""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from math import isfinite
from typing import Any, TypeAlias

from ..data import as_data, as_key

LARGEST_EXACT = 2**53 - 1
Wanted: TypeAlias = dict[str, "Wanted"] | None
"""The keys to take of an object, and what to take of each. `None` is all of it."""

_DOTTED_NAME = re.compile(r"[\w$]+(?:\??\.[\w$]+)*")
_LARGE_NUMBER = re.compile(r"[:,\[]-?(?:[0-9]{16}|[0-9.]+e\+)")
_MOST_KEYS_TO_LEAVE_OUT = 10_000


def wanted_by(source: str) -> Wanted:
    """What the source names, such as `httpResponse.statusCode`. It may still reach for more."""
    paths = {tuple(name.replace("?", "").split(".")) for name in _DOTTED_NAME.findall(source)}
    wanted: dict[str, Any] = {}
    for *outer, last in sorted(paths, key=len, reverse=True):
        holder = wanted
        for key in outer:
            holder = holder.setdefault(key, {})
        holder[last] = None
    return wanted


class Inputs:
    """The variables as JSON `text`. The engine fills the `gaps` in it, which are null there."""

    def __init__(self, variables: Mapping[str, Any], wanted: Wanted) -> None:
        self.gaps: list[tuple[tuple[Any, ...], str | None]] = []
        """Each path, with the number that belongs there, or `None` if its value was left out."""
        self.has_decimal = False
        """Whether a `Decimal` goes in as a plain number."""
        self.large_floats: set[float] = set()
        self.text = json.dumps(self._of_object(variables, wanted, ()), separators=(",", ":"))

    def _of_object(self, value: Mapping[Any, Any], wanted: Wanted, path: tuple[Any, ...]) -> Any:
        found = {}
        for given, item in value.items():
            key = as_key(given)
            if wanted is None:
                found[key] = self._of(item, None, (*path, key))
            elif key in wanted and _is_taken_whole(item, wanted[key]) and _is_plain(item):
                found[key] = item
            elif key in wanted:
                found[key] = self._of(item, wanted[key], (*path, key))
            else:
                found[key] = None
                self.gaps.append(((*path, key), None))
        return found

    def _of(self, value: Any, wanted: Wanted, path: tuple[Any, ...]) -> Any:
        if value is None or type(value) in (str, bool):
            return value
        if type(value) is int and abs(value) <= LARGEST_EXACT:
            return value
        if type(value) is float and isfinite(value):
            if abs(value) > LARGEST_EXACT:
                self.large_floats.add(value)
            return value
        if isinstance(value, Mapping):
            return self._of_object(value, None if _is_taken_whole(value, wanted) else wanted, path)
        if isinstance(value, list):
            return [self._of(item, None, (*path, n)) for n, item in enumerate(value)]
        if isinstance(value, Decimal):
            self.has_decimal |= _is_plain_number(value)
            self.gaps.append((path, str(value)))
        elif type(value) in (int, float):
            self.gaps.append((path, json.dumps(value)))
        elif (data := as_data(value)) is not value:
            return self._of(data, wanted, path)
        else:
            raise ValueError(f"JavaScript cannot hold a {type(value).__name__} exactly")
        return None


def _is_plain_number(number: Decimal) -> bool:
    is_small = number.is_finite() and abs(float(number)) <= LARGEST_EXACT
    return is_small and Decimal(repr(float(number))) == number


def _is_taken_whole(value: Any, wanted: Wanted) -> bool:
    if isinstance(value, Mapping):
        return wanted is None or len(value) > _MOST_KEYS_TO_LEAVE_OUT
    return wanted is None or isinstance(value, list)


def _is_plain(value: Any) -> bool:
    """Whether JSON as it is will do. Asking is ten times as quick as going through the value."""
    try:
        return not _LARGE_NUMBER.search(json.dumps([value], allow_nan=False, separators=(",", ":")))
    except (TypeError, ValueError):
        return False
