"""Give up on a worker that takes too long, and find out when it has really ended."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from .._steps import Steps, wait_at_most
from .observer import Observer, current_observer

SHORTEST_GRACE, LONGEST_GRACE = 2.0, 30.0


class TimedOut(Exception):
    """A worker has been given up on. It may still be running."""

    def __init__(self, seconds: float, future: Future[Any], observer: Observer | None) -> None:
        super().__init__(f"The attempt took longer than its timeout of {seconds:g} s.")
        self.straggler = Straggler(future, observer)


class Straggler:
    """What is left of a worker that was given up on."""

    def __init__(self, future: Future[Any], observer: Observer | None) -> None:
        self._future, self._observer = future, observer
        self._contexts: list[Context] | None = None
        self._left_a_thread = False

    @property
    def may_have_finished(self) -> bool:
        """Once it has ended: whether it may have gone on to the end of its work."""
        has_returned = not self._future.cancelled() and self._future.exception() is None
        return (
            has_returned or self._left_a_thread or bool(self._observer and self._observer.is_late)
        )

    def ends_within(self, seconds: float) -> Steps[bool]:
        """Wait for it, and for any thread that it started through LangChain or asyncio."""
        deadline = time.monotonic() + seconds
        yield wait_at_most(self._future, seconds)
        while self._future.done():
            if not self._has_threads():
                return True
            self._left_a_thread = True
            if time.monotonic() > deadline:
                break
            yield wait_at_most(Future(), 0.05)
        return False

    def _has_threads(self) -> bool:
        """Cancelling a coroutine leaves its threads running, in copies of its context."""
        if self._contexts is None:
            every = (found for found in gc.get_objects() if type(found) is Context)
            ours = (
                c for c in every if self._observer and c.get(current_observer) is self._observer
            )
            self._contexts = list(ours)
        return any(map(_is_entered, self._contexts))


def _is_entered(context: Context) -> bool:
    try:
        return context.run(bool)
    except RuntimeError:
        return True


def within(
    seconds: float, future: Future[Any], cancel: Callable[[], object], observer: Observer | None
) -> Steps[Any]:
    """The result of a worker that is under way. It raises `TimedOut` if that comes too late."""
    try:
        yield wait_at_most(future, seconds)
    finally:  # also when the run itself is cancelled
        if is_late := not future.done():
            if observer:
                observer.is_given_up = True
            cancel()
    if is_late:
        raise TimedOut(seconds, future, observer)
    return future.result()


def grace_after(timeout: float | None) -> float:
    """For how many seconds a worker that was given up on is waited for."""
    return min(LONGEST_GRACE, max(SHORTEST_GRACE, timeout or LONGEST_GRACE))
