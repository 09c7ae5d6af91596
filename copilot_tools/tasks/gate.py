"""Let a wave's tasks start in order, a few at a time, from threads or from coroutines.

LangGraph's `max_concurrency` cannot do this job. It shares one pool with the checkpointer, so a
finished task would not be saved until the whole wave had started.
"""

import threading
from collections import defaultdict
from concurrent.futures import Future
from itertools import count


class Gate:
    def __init__(self, width: int) -> None:
        self._lock = threading.Lock()
        self._turns: defaultdict[int, Future[None]] = defaultdict(Future)
        self._admitted, self._arrived = count(), count()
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
