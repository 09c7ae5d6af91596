"""Read an expression's result, and refuse one in which floating point has changed a number."""

import re
from decimal import Decimal
from typing import Any

from ..._documents import exact_number
from ..data import read_json
from .inputs import LARGEST_EXACT, Inputs

_FRACTION = re.compile(r"(?<![0-9])[0-9]++\.[0-9]+")
_MOST_TRUE_DIGITS = 15
_FIRST_EXPONENT = 1e21
"""From here on JavaScript writes an exponent, so the number does not pass for a whole one."""


def read_result(text: str, inputs: Inputs) -> Any:
    """The value of the JSON text that the engine has made of these inputs."""

    def read_float(written: str) -> float | Decimal:
        number = exact_number(written)
        is_large = isinstance(number, float) and LARGEST_EXACT < abs(number) < _FIRST_EXPONENT
        if is_large and number not in inputs.large_floats:
            raise ValueError("a number past 2^53 may have lost digits; keep it a BigInt or a text")
        return number

    if inputs.has_decimal and (fractions := _long_fractions(text)):
        given = _long_fractions(f"{inputs.text} {[number for _, number in inputs.gaps]}")
        if fractions - given:
            raise ValueError("arithmetic on a decimal has left a rounding error; use toFixed")
    return read_json(text, read_float)


def _long_fractions(text: str) -> set[str]:
    """The digits of each, also if it has been put in a text, such as a URL."""
    digits = (number.replace(".", "").strip("0") for number in _FRACTION.findall(text))
    return {each for each in digits if len(each) > _MOST_TRUE_DIGITS}
