"""Tell a time that was worked out from the clock, such as "now + 30 days", from a chosen one."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

TIME_IN_TEXT = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)?"
_SLACK = 2
"""Seconds, for a clock that drops fractions."""
_QUARTER_HOUR = 900
"""A span of days is a multiple of this, whatever the time zone."""
_DAY = 86_400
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
        return self._moment(seconds)._replace(has_zone=bool(value.tzinfo))

    def _moment(self, seconds: float) -> Moment:
        is_near = abs(seconds - self.ended) < _DAY
        return Moment(seconds, is_near or self._is_round_span_from(seconds))

    def _from_number(self, number: Any) -> Moment | None:
        with suppress(ArithmeticError, ValueError):
            for seconds in (float(number), float(number) / 1000):
                if abs(seconds - self.ended) < _FARTHEST_NUMBER:
                    return self._moment(seconds)
        return None

    def _is_round_span_from(self, seconds: float) -> bool:
        remainder = (seconds - self.began + _SLACK) % _QUARTER_HOUR
        return remainder <= self.ended - self.began + 2 * _SLACK

    def explains(self, shift: float, later: "Period") -> bool:
        """Whether the clock may have moved by `shift` from a reading in this to one in `later`."""
        return later.began - self.ended - _SLACK <= shift <= later.ended - self.began + _SLACK


def is_time(value: Any) -> bool:
    return Period(time.time(), time.time()).moment_in(value) is not None


def is_round(seconds: float) -> bool:
    """Whether a time is on the minute, as a chosen one often is, and a clock's seldom."""
    return seconds % 60 == 0
