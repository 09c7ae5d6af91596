"""The attempts that are running at one time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from .._steps import Steps, Threads, wait_at_most
from ..attempts.pipeline import Worker
from .running import Running


class Crew:
    """Starts attempts in the background, and hands them back when they have ended."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._threads = Threads()
        self._running: dict[str, Running] = {}
        self._ended = deque[Running]()
        self._bell = Future[None]()
        self.has_started = False

    def __len__(self) -> int:
        return len(self._running)

    def __iter__(self) -> Iterator[Running]:
        return iter(self._running.values())

    def start(self, running: Running, *, in_this_thread: bool) -> Steps[None]:
        def ring(_: object) -> None:
            self._ended.append(running)
            with suppress(InvalidStateError):
                self._bell.set_result(None)

        background = yield from running.prepare(self._worker)
        background.future.add_done_callback(ring)
        self._running[running.job.task["id"]] = running
        self.has_started = True
        if in_this_thread:
            background.run_here()
        else:
            yield background.start(self._threads)

    def wait(self, seconds: float) -> Steps[None]:
        """Wait until an attempt has ended, or the time is up."""
        self._bell = Future()
        if not self._ended:
            yield wait_at_most(self._bell, seconds)

    def take_ended(self) -> Iterator[Running]:
        while self._ended:
            yield self._running.pop(self._ended.popleft().job.task["id"])

    def close(self) -> None:
        self._threads.close()
