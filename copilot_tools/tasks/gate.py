"""Let a wave's tasks start in order, a few at a time, from threads or from coroutines.

LangGraph's `max_concurrency` cannot do this job. It shares one pool with the checkpointer, so a
finished task would not be saved until the whole wave had started.
"""

import threading
from collections import defaultdict
from concurrent.futures import Future
from itertools import count
from weakref import WeakValueDictionary


class Gate:
    def __init__(self, width: int) -> None:
        self._lock = threading.Lock()
        self._turns: defaultdict[int, Future[None]] = defaultdict(Future)
        self._admitted, self._arrived = count(), count()
        self.joined: set[int] = set()
        self.error: BaseException | None = None
        """Set when the run must stop, so that those still waiting do not start."""
        for _ in range(width):
            self.leave()

    def turn(self, ticket: int | None) -> Future[None]:
        """Resolves when the holder may start. With no tickets, it is first come, first served."""
        with self._lock:
            return self._turns[next(self._arrived) if ticket is None else ticket]

    def leave(self) -> None:
        with self._lock:
            turn = self._turns[next(self._admitted)]
        if turn.set_running_or_notify_cancel():
            turn.set_result(None)


class ResumedGates:
    """A wave's gate is not stored, so after a resume its remaining tasks meet at a new one."""

    def __init__(self, width: int) -> None:
        self._width, self._lock = width, threading.Lock()
        self._gates: WeakValueDictionary[str, Gate] = WeakValueDictionary()

    def join(self, run: str, ticket: int) -> Gate:
        with self._lock:
            gate = self._gates.get(run)
            # A ticket seen twice means another resume. An error can keep the old gate alive.
            if gate is None or ticket in gate.joined:
                gate = self._gates[run] = Gate(self._width)
            gate.joined.add(ticket)
            return gate
