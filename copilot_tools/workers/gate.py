"""Let a wave's tasks start in order, a few at a time, from threads or from coroutines.

LangGraph's `max_concurrency` cannot do this job. It shares one pool with the checkpointer, so a
finished task would not be saved until the whole wave had started.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..verify.redaction import Redactor

# Seconds for LangGraph to take a task's result after its node has returned.
_TIME_TO_STORE = 0.05


class Gate:
    """Admits `width` tasks at a time."""

    def __init__(self, width: int) -> None:
        self._lock = threading.Lock()
        self._turns: defaultdict[int, Future[None]] = defaultdict(Future)
        self._admitted, self._arrived = count(), count()
        self.joined: set[int] = set()
        self.error: BaseException | None = None
        """Set when the run must stop, so that those still waiting do not start."""
        self.redactor: Redactor | None = None
        """The wave's tasks share one, because making it reads the whole world."""
        self.keys: set[str] = set()
        """The idempotency keys of the tasks that have begun on a journal."""
        self._working, self._stopping, self._idle = 0, False, Future[None]()
        self._idle.set_running_or_notify_cancel()  # so that no one waiter can cancel it for all
        for _ in range(width):
            self._admit()

    def turn(self, ticket: int | None) -> Future[None]:
        """Resolves when the holder may start. With no tickets, it is first come, first served."""
        with self._lock:
            return self._turns[next(self._arrived) if ticket is None else ticket]

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold an admitted task's place, and admit the next task afterwards."""
        with self._lock:
            self._working += 1
        try:
            yield
        finally:
            with self._lock:
                self._working -= 1
                if self.error and not self._working and not self._stopping:
                    self._stopping = True
                    threading.Timer(_TIME_TO_STORE, self._idle.set_result, [None]).start()
            self._admit()

    def idle(self) -> Future[None]:
        """Resolves once `error` is set and the tasks that were under way have ended."""
        return self._idle

    def _admit(self) -> None:
        with self._lock:
            turn = self._turns[next(self._admitted)]
        if turn.set_running_or_notify_cancel():
            turn.set_result(None)


class WaveId(str):
    """Names a wave in its `Send`s, which must be plain data because tracers copy them.

    Unlike a bare string it can be referred to weakly, so its gate goes when the wave does.
    """


class Gates:
    """The gates of the waves that are running."""

    def __init__(self, width: int) -> None:
        self._width, self._lock = width, threading.Lock()
        self.by_wave: WeakKeyDictionary[WaveId, Gate] = WeakKeyDictionary()
        self._resumed: WeakValueDictionary[str, Gate] = WeakValueDictionary()

    def open(self) -> WaveId:
        """Make a gate for a new wave."""
        wave = WaveId(uuid4().hex)
        self.by_wave[wave] = Gate(self._width)
        return wave

    def rejoin(self, run: str, ticket: int) -> Gate:
        """A wave's gate is not stored, so after a resume its remaining tasks meet at a new one."""
        with self._lock:
            gate = self._resumed.get(run)
            # A ticket seen twice means another resume. An error can keep the old gate alive.
            if gate is None or ticket in gate.joined:
                gate = self._resumed[run] = Gate(self._width)
            gate.joined.add(ticket)
            return gate
