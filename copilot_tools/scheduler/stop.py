"""Tell a run's workers to start nothing more, from whichever thread hears that it should end."""

import logging
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from langgraph.errors import GraphDrained

logger = logging.getLogger(__name__)
_END = object()


class Stop:
    """Why a run should end. LangGraph alone would wait for a subgraph to work its whole queue."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        """What the workers raise once their running tasks have ended."""
        self.is_urgent = False
        """Whether they should not even wait for those."""
        self.listeners: set[object] = set()

    def reader_has_gone(self) -> None:
        self.error = self.error or GraphDrained("the stream was closed")

    def watch(self, chunks: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """Pass on a run's chunks, and notice Ctrl-C or a reader that goes away."""
        with closing(chunks):
            while True:
                with self._on_ctrl_c():
                    chunk = next(chunks, _END)
                if chunk is _END:
                    break
                try:
                    yield chunk
                except BaseException:
                    self.reader_has_gone()
                    raise
        if self.error:  # it came as the last task ended
            raise self.error

    @contextmanager
    def _on_ctrl_c(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._heard_ctrl_c)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._heard_ctrl_c:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _heard_ctrl_c(self, *_: object) -> None:
        is_first = self.error is None
        self.error = KeyboardInterrupt()
        if is_first and self.listeners:
            logger.warning("Waiting for the running tasks. Press Ctrl-C again to stop at once.")
            return
        self.is_urgent = True
        raise KeyboardInterrupt
