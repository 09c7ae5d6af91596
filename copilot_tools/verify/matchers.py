"""Stand-ins for values that an expectation cannot or need not spell out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .values import Expectation


class Matcher(Expectation, ABC):
    """Subclass this to write a matcher. Its `repr` is what reports show.

    >>> class Even(Matcher):
    ...     def matches(self, value): return value % 2 == 0
    """

    @abstractmethod
    def matches(self, value: Any) -> bool:
        """Whether `value` will do. It is present, and made of dicts, lists and leaves."""


@dataclass(frozen=True)
class Anything(Matcher):
    """Any value, so long as there is one.

    >>> changes = {"A17": {"refunded_at": Anything()}}
    """

    def matches(self, value: Any) -> bool:
        return True


@dataclass(frozen=True)
class Approx(Matcher):
    """A number within `tolerance` of `value`.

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


@dataclass(frozen=True)
class Regex(Matcher):
    """Text that matches `pattern` from its first character to its last.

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
    """A value for which `predicate` is true. If it raises, the value does not match.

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
    """Any of the options, which may be values, records, other matchers or `ABSENT`.

    >>> changes = {"A17": {"status": OneOf("refunded", Regex("credited.*"))}}
    """

    def __init__(self, *options: Any) -> None:
        if not options:
            raise ValueError("OneOf needs at least one option.")
        self.options = options

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.options))})"


class NewRecords(Expectation):
    """A table or list as it started, plus exactly these records under keys of any value.

    Name every field, except one that only repeats the generated key. `changes` is laid over
    the records that were there already.

    >>> changes = {"refunds": NewRecords({"order": "A17", "at": Anything()})}
    """

    def __init__(self, *records: Any, changes: Mapping[Any, Any] | None = None) -> None:
        self.records = records
        self.changes = dict(changes or {})

    def __repr__(self) -> str:
        return f"NewRecords({', '.join(map(repr, self.records))})"
