"""Tell a time that was worked out from the clock, such as "now + 30 days", from a chosen one."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

TIME_IN_TEXT = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)?"
_SLACK = 2
"""Seconds, for a clock that drops fractions."""
_HOUR = 3600
_DAY = 24 * _HOUR
_FARTHEST_NUMBER = 400 * _DAY


class Moment(NamedTuple):
    """A time in some work."""

    seconds: float
    may_follow_clock: bool
    has_zone: bool = True


class Period(NamedTuple):
    """From when until when some work could have read the clock."""

    began: float
    ended: float

    def moment_in(self, value: Any) -> Moment | None:
        """The value as a time, if it is one. A number may be seconds or milliseconds since 1970."""
        if type(value) in (int, float, Decimal):
            return self._from_number(value)
        if isinstance(value, str) and re.fullmatch(TIME_IN_TEXT, value):
            with suppress(ValueError):
                value = datetime.fromisoformat(value)
        if not isinstance(value, datetime):
            return None
        seconds = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        is_round = not value.second and not value.microsecond  # as people and models choose them
        return Moment(seconds, not is_round or self._is_hours_from(seconds), bool(value.tzinfo))

    def _from_number(self, number: Any) -> Moment | None:
        with suppress(ArithmeticError, ValueError):
            for seconds in (float(number), float(number) / 1000):
                distance = abs(seconds - self.ended)
                if distance < _FARTHEST_NUMBER:
                    return Moment(seconds, distance < _DAY or self._is_hours_from(seconds))
        return None

    def _is_hours_from(self, seconds: float) -> bool:
        return (seconds - self.began + _SLACK) % _HOUR <= self.ended - self.began + 2 * _SLACK

    def explains(self, shift: float, later: "Period") -> bool:
        """Whether the clock may have moved by `shift` from a reading in this to one in `later`."""
        return later.began - self.ended - _SLACK <= shift <= later.ended - self.began + _SLACK
