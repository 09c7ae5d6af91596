"""Let this process's users of a database wait for each other in order, and without a timeout."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from math import inf
from typing import TypeVar
from weakref import WeakSet

from sqlalchemy.util import await_only, concurrency

from ..._steps import call

T = TypeVar("T")
_LOOK_UP_EVERY = 0.05
_LONG_WAIT = 60.0
_STILL_WAITING = (
    "A task has waited a minute for another attempt to end. If its tool holds a lock of its own "
    "meanwhile, the two may be waiting for each other: remove that lock, or pass atomic=False."
)
logger = logging.getLogger(__name__)
_gates: WeakSet["Gate"] = WeakSet()


class Gate:
    """A number of places. Attempts hold one for long, so brief work goes ahead of them."""

    def __init__(self, places: float) -> None:
        self._places = places
        self.reset()
        _gates.add(self)

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._brief_queue = deque[object]()
        self._attempt_queue = deque[object]()
        self._taken = 0
        self.attempts = 0
        """How many attempts hold a place."""

    def enter(self, keep_waiting: Callable[[], None]) -> None:
        """Take a place for an attempt. `keep_waiting` raises to give up."""
        self._take(self._attempt_queue, keep_waiting)

    def leave(self) -> None:
        with self._changed:
            self.attempts -= 1
            self._give_back()

    @contextmanager
    def briefly(self, *, is_async: bool) -> Iterator[None]:
        """Hold a place for work that waits for no model."""
        taken = Future[None]()

        def take() -> None:
            self._take(self._brief_queue, lambda: None)
            taken.set_result(None)

        try:
            blocking(take, is_async=is_async)
            yield
        finally:  # if the caller was cancelled, the place may come later
            taken.add_done_callback(lambda _: self._give_back())

    def _take(self, queue: deque[object], keep_waiting: Callable[[], None]) -> None:
        ticket = object()
        with self._changed:
            queue.append(ticket)
            warn_at = time.monotonic() + _LONG_WAIT
            try:
                while self._taken >= self._places or self._next() is not ticket:
                    keep_waiting()
                    if time.monotonic() > warn_at and self._next() is ticket:
                        logger.warning(_STILL_WAITING)
                        warn_at = inf
                    elif self._next() is not ticket:
                        warn_at = time.monotonic() + _LONG_WAIT
                    self._changed.wait(_LOOK_UP_EVERY)
                self._taken += 1
                self.attempts += queue is self._attempt_queue
            finally:
                queue.remove(ticket)
                self._changed.notify_all()

    def _next(self) -> object:
        return (self._brief_queue or self._attempt_queue)[0]

    def _give_back(self) -> None:
        with self._changed:
            self._taken -= 1
            self._changed.notify_all()


def blocking(work: Callable[[], T], *, is_async: bool) -> T:
    """Do work that may wait. Under an async engine, the event loop goes on meanwhile."""
    if not (is_async and asyncio._get_running_loop() and concurrency.in_greenlet()):
        return work()
    result: T = await_only(call(copy_context().run, work).arun())
    return result


def _after_fork() -> None:
    for gate in list(_gates):
        gate.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
