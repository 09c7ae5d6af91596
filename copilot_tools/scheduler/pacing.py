"""When the next task may start: backoff for one task, and slowing down for all of them."""

from collections import deque
from collections.abc import Collection
from math import inf

from langgraph.types import RetryPolicy

from .._services.reading import Kind, Reading

DEFAULT_POLICY = RetryPolicy(retry_on=Exception)
LONGEST_OUTAGE = 3600.0
"""After this many seconds without a success, the run stops, and can be resumed."""
FREE_RETRIES = 8
"""How often one task may meet a provider's error before that counts as an attempt."""
_ERRORS_IN_AN_OUTAGE = 3
_LONGEST_BETWEEN_PROBES = 30.0
_FASTEST_PACE = 1000.0
_CUT = 0.88
_QUICK_GROWTH = 1.25
_CAREFUL_GROWTH = 1.002


def checked_policy(policy: RetryPolicy | None) -> RetryPolicy:
    """The user's policy, or the default. It raises for one that could not be followed."""
    if policy is None:
        return DEFAULT_POLICY
    if not isinstance(policy, RetryPolicy):
        raise TypeError(f"retry_policy must be one of LangGraph's RetryPolicy, not {policy!r}.")
    if not callable(policy.retry_on) and not are_exception_classes(policy.retry_on):
        raise TypeError(f"retry_on takes exception classes or a function, not {policy.retry_on!r}.")
    if not all(
        n >= 0 for n in (policy.initial_interval, policy.backoff_factor, policy.max_interval)
    ):
        raise ValueError(f"The waits of a retry_policy cannot be negative: {policy!r}.")
    return policy


def are_exception_classes(given: object) -> bool:
    return isinstance(given, Collection) and all(
        isinstance(kind, type) and issubclass(kind, BaseException) for kind in given
    )


class Pacer:
    """Spaces the starts of attempts once a provider has pushed back. Times are monotonic."""

    def __init__(self, policy: RetryPolicy, now: float) -> None:
        self._shortest = max(min(policy.initial_interval, policy.max_interval), 0.001)
        self._longest = max(self._shortest, min(policy.max_interval, _LONGEST_BETWEEN_PROBES))
        self._rate = inf
        self._ceiling = inf
        self._slowed_at = -inf
        self._paced = self._paused_until = self._last_start = self._last_error = -inf
        self._gaps = deque[float](maxlen=100)
        """The seconds between the latest successes."""
        self._last_success = now
        self._errors = 0
        self._first_error = inf

    @property
    def next_start(self) -> float:
        """The earliest time for the next attempt."""
        probe = -inf
        if self._errors >= _ERRORS_IN_AN_OUTAGE:
            # The longer it has lasted, the less often one task finds out whether it is over.
            lasted = self._last_error - self._first_error
            probe = self._last_start + min(self._longest, max(self._shortest, lasted / 8))
        return max(self._paced, self._paused_until, probe)

    @property
    def is_hopeless(self) -> bool:
        """Whether the provider has been away, or asks us to stay away, for too long."""
        return max(self._last_error, self._paused_until) - self._first_error > LONGEST_OUTAGE

    @staticmethod
    def is_too_long_a_wait(reading: Reading) -> bool:
        return (reading.retry_after or 0) > LONGEST_OUTAGE

    def started(self, now: float) -> None:
        self._last_start = now
        if self._rate < inf:  # a start that came a little late does not put off the next
            self._paced = max(self._paced, now - 0.05) + 1 / self._rate

    def got_through(self, now: float) -> None:
        """An attempt has ended without an error from a provider."""
        if self._last_error - self._first_error < 4 * self._shortest:  # or else it was an outage
            self._gaps.append(max(0, now - self._last_success))
        self._errors = 0
        self._first_error = inf
        self._last_success = now
        if self._rate < inf:
            # Quickly up to just under the rate that was too much, and then with care.
            quick = min(self._rate * _QUICK_GROWTH, _CUT * self._ceiling)
            self._rate = max(quick, self._rate * _CAREFUL_GROWTH)
            self._rate = inf if self._rate > _FASTEST_PACE else self._rate

    def was_refused(self, failure: Reading, began: float, now: float) -> None:
        """An attempt that started at `began` has met this error."""
        self._errors = self._errors + 1
        self._first_error = min(self._first_error, now)
        self._last_error = now
        is_limit = failure.kind is Kind.RATE_LIMIT
        if failure.retry_after and (is_limit or self._errors >= _ERRORS_IN_AN_OUTAGE):
            self._paused_until = max(self._paused_until, now + failure.retry_after)
        # Once for each burst. What was started before the last cut says nothing about the new rate.
        if is_limit and min(began, self._last_success) > self._slowed_at + 2 * self._shortest:
            self._slowed_at = now
            if len(self._gaps) < 10:
                self._rate = min(self._rate, 1 / self._shortest)
            else:
                achieved = len(self._gaps) / max(sum(self._gaps), 0.001)
                self._ceiling = min(self._rate, _QUICK_GROWTH * achieved)
                self._rate = _CUT * self._ceiling
            self._paced = max(self._paced, now + 1 / self._rate)
