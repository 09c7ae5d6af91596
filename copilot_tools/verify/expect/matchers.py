"""Stand-ins for values that an expectation cannot or need not spell out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..diff.values import Expectation


class Matcher(Expectation, ABC):
    """Subclass this to write a matcher. Its `repr` is what reports show.

    >>> class Even(Matcher):
    ...     def matches(self, value):
    ...         return value % 2 == 0
    >>> Even().matches(4)
    True
    """

    @abstractmethod
    def matches(self, value: Any) -> bool:
        """Say whether `value` is acceptable. It is present, and made of dicts, lists and scalars.

        >>> from copilot_tools.verify import Regex
        >>> Regex("R-[0-9]+").matches("R-17")
        True
        """


@dataclass(frozen=True)
class Anything(Matcher):
    """Matches any value, so long as there is one.

    >>> from copilot_tools import verify_state
    >>> verify_state(start={}, final={"at": "09:30"}, changes={"at": Anything()}).passed
    True
    """

    def matches(self, value: Any) -> bool:
        return True


@dataclass(frozen=True)
class Approx(Matcher):
    """Matches a number within `tolerance` of `value`.

    >>> Approx(19.99, tolerance=0.01).matches(20)
    True
    """

    value: float | Decimal
    tolerance: float | Decimal = 1e-6

    def matches(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            return False
        gap = abs(Decimal(str(value)) - Decimal(str(self.value)))
        return gap.is_finite() and gap <= Decimal(str(self.tolerance))


@dataclass(frozen=True, kw_only=True)
class Number(Matcher):
    """Matches a number within bounds. Anything but a number raises, so an `Ask` asks about it.

    Args:
        above, at_least, below, at_most: The bounds. Give one or more.

    >>> Number(above=0, at_most=500).matches(500)
    True
    """

    above: float | Decimal | None = None
    at_least: float | Decimal | None = None
    below: float | Decimal | None = None
    at_most: float | Decimal | None = None

    def __post_init__(self) -> None:
        bounds = [_as_decimal(bound) for bound in vars(self).values() if bound is not None]
        if not bounds or any(bound.is_nan() for bound in bounds):
            raise ValueError("Number needs a number as `above`, `at_least`, `below` or `at_most`.")

    def matches(self, value: Any) -> bool:
        number = _as_decimal(value)
        return (
            (self.above is None or number > _as_decimal(self.above))
            and (self.at_least is None or number >= _as_decimal(self.at_least))
            and (self.below is None or number < _as_decimal(self.below))
            and (self.at_most is None or number <= _as_decimal(self.at_most))
        )

    def __repr__(self) -> str:
        bounds = (f"{name}={bound!r}" for name, bound in vars(self).items() if bound is not None)
        return f"Number({', '.join(bounds)})"


def _as_decimal(value: Any) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{value!r} is not a number.")
    return Decimal(repr(value) if isinstance(value, float) else value)


@dataclass(frozen=True)
class Regex(Matcher):
    """Matches text that fits `pattern` from its first character to its last.

    >>> Regex("R-[0-9]+").matches("R-17")
    True
    """

    pattern: str

    def __post_init__(self) -> None:
        re.compile(self.pattern)

    def matches(self, value: Any) -> bool:
        return isinstance(value, str) and re.fullmatch(self.pattern, value) is not None


@dataclass(frozen=True)
class Where(Matcher):
    """Matches a value that a function of yours accepts.

    Args:
        predicate: A function of the value. If it raises, the value does not match.
        description: What is wanted, in words, for the report.

    >>> Where(lambda total: total > 0, "positive").matches(5)
    True
    """

    predicate: Callable[[Any], object]
    description: str = ""

    def matches(self, value: Any) -> bool:
        return bool(self.predicate(value))

    def __repr__(self) -> str:
        return f"Where({self.description or getattr(self.predicate, '__name__', 'predicate')})"


class OneOf(Expectation):
    """Matches any of the `options`, which may be values, records, other matchers or `ABSENT`.

    >>> from copilot_tools import verify_state
    >>> verify_state(start={}, final={"n": 2}, changes={"n": OneOf(1, 2)}).passed
    True
    """

    def __init__(self, *options: Any) -> None:
        if not options:
            raise ValueError("OneOf needs at least one option.")
        self.options = options

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.options))})"


class NewRecords(Expectation):
    """Matches a table or list as it started, plus exactly these records under any keys.

    Each record is found by its literal fields. Records that differ only in a matcher are tried pair
    by pair, which takes seconds for a thousand.

    Args:
        records: The new records. Name every field, except one that repeats the generated key.
        changes: What should change in the records that were there already.

    >>> from copilot_tools import verify_state
    >>> final = {7: {"id": 7, "order": "A17"}}
    >>> verify_state(start={}, final=final, changes=NewRecords({"order": "A17"})).passed
    True
    """

    def __init__(self, *records: Any, changes: Mapping[Any, Any] | None = None) -> None:
        self.records = records
        self.changes = dict(changes or {})

    def __repr__(self) -> str:
        return f"NewRecords({', '.join(map(repr, self.records))})"
