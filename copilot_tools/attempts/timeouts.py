"""Give up on a worker that takes too long.

An async worker is cancelled, and an agent can start no further call. Python cannot kill a thread,
so a journal stops its statement and fences it off. On any other world it gets two seconds to end.
The time of a check, a pause or a wait for another attempt's locks does not count.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._steps import Steps, call, wait_at_most

_LOOK_UP_EVERY = 0.1
GRACE = 2.0
"""For how many seconds a worker that was given up on may clean up before others use its world."""


class TimedOut(Exception):
    """A worker has been given up on. It may still be running."""

    def __init__(self, seconds: float, future: Future[Any]) -> None:
        cause = f"The attempt took longer than its timeout of {seconds:g} s."
        super().__init__(f"{cause} A thread cannot be stopped, so it may yet do the work.")
        self.future = future


def within(
    seconds: float,
    future: Future[Any],
    give_up: Callable[[], object],
    is_waiting: Callable[[], bool] | None = None,
) -> Steps[Any]:
    """The result of a worker that is under way. It raises `TimedOut` if that comes too late.

    The clock stands still while the worker `is_waiting` for another attempt.
    """
    deadline = time.monotonic() + seconds
    ended: list[float] = []
    future.add_done_callback(lambda _: ended.append(time.monotonic()))
    try:
        while is_waiting and not future.done() and (now := time.monotonic()) < deadline:
            yield wait_at_most(future, min(_LOOK_UP_EVERY, seconds / 4, deadline - now))
            if not future.done() and (yield call(is_waiting)):
                deadline += time.monotonic() - now
        yield wait_at_most(future, max(0, deadline - time.monotonic()))
        # A coroutine that blocks the event loop also keeps its timeout from firing.
        if future.done() and min(ended, default=time.monotonic()) <= deadline:
            return future.result()
        raise TimedOut(seconds, future)
    finally:  # also when the run itself is cancelled
        if not future.done():
            give_up()
