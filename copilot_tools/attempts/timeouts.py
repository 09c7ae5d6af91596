"""Give up on a worker that takes too long, and find out when it has really ended."""

import asyncio
import gc
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from types import CellType, FunctionType
from typing import Any

from .._steps import Steps, wait_at_most
from .observer import Observer, current_observer

SHORTEST_GRACE = 2.0
LONGEST_GRACE = 30.0


class TimedOut(Exception):
    """A worker has been given up on. It may still be running."""

    def __init__(self, seconds: float, straggler: "Straggler") -> None:
        super().__init__(f"The attempt took longer than its timeout of {seconds:g} s.")
        self.straggler = straggler


class Straggler:
    """What is left of a worker that is given up on. Make it before the worker is cancelled."""

    def __init__(self, future: Future[Any], observer: Observer | None) -> None:
        self._future = future
        self._observer = observer
        self._contexts: list[Context] | None = None
        self._left_a_thread = False
        self._started = _started_by(observer) if observer else []
        future.add_done_callback(self._forget_what_has_ended)

    def _forget_what_has_ended(self, _: object) -> None:
        self._started = [each for each in self._started if not each.done()]

    @property
    def may_have_finished(self) -> bool:
        """Once it has ended: whether it may have gone on to the end of its work."""
        futures = (self._future, *self._started)
        has_returned = any(not each.cancelled() and each.exception() is None for each in futures)
        return (
            has_returned or self._left_a_thread or bool(self._observer and self._observer.is_late)
        )

    def ends_within(self, seconds: float) -> Steps[bool]:
        """Wait for it, and for any task or thread that it started through LangChain or asyncio."""
        deadline = time.monotonic() + seconds
        yield wait_at_most(self._future, seconds)
        while self._future.done():
            if self._has_threads():
                self._left_a_thread = True
            elif all(each.done() for each in self._started):
                return True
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


def _started_by(observer: Observer) -> list[Any]:
    """The asyncio tasks of a worker that are under way, and the executor calls that they await.

    Either can outlive the worker's cancellation. asyncio has no public way to list them, but a task
    refers to its context, and to the future that it awaits, whose callback closes over the call.
    """

    def is_ours(part: object) -> bool:
        return type(part) is Context and part.get(current_observer) is observer

    tasks = asyncio.all_tasks(observer.task.get_loop()) if observer.task else ()
    found: list[Any] = [task for task in tasks if any(map(is_ours, gc.get_referents(task)))]
    parts = gc.get_referents(*found)
    seen = set[int]()
    for part in parts:
        if id(part) in seen or isinstance(part, asyncio.Task):
            continue
        seen.add(id(part))
        if isinstance(part, Future) and not part.done():
            found.append(part)
        elif isinstance(part, asyncio.Future | list | tuple | FunctionType | CellType):
            parts += gc.get_referents(part)
    return [each for each in found if each is not observer.task]


def _is_entered(context: Context) -> bool:
    try:
        return context.run(bool)
    except RuntimeError:
        return True


def within(
    seconds: float, future: Future[Any], cancel: Callable[[], object], observer: Observer | None
) -> Steps[Any]:
    """The result of a worker that is under way. It raises `TimedOut` if that comes too late."""
    deadline = time.monotonic() + seconds
    ended = list[float]()
    future.add_done_callback(lambda _: ended.append(time.monotonic()))
    try:
        yield wait_at_most(future, seconds)
        # A coroutine that blocks the event loop also keeps its timeout from firing.
        if future.done() and min(ended, default=time.monotonic()) <= deadline:
            return future.result()
        raise TimedOut(seconds, Straggler(future, observer))
    finally:  # also when the run itself is cancelled
        if not future.done():
            if observer:
                observer.is_given_up = True
            cancel()


def grace_after(timeout: float | None) -> float:
    """For how many seconds a worker that was given up on is waited for."""
    return min(LONGEST_GRACE, max(SHORTEST_GRACE, timeout or LONGEST_GRACE))
