"""What every kind of world provides."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_before_delay

from ..._services.reading import Kind, read_error
from ..._steps import awaited
from ..diff.values import Source
from ..spec import Spec

LONGEST_RATE_LIMIT = 120.0
"""For how many seconds one read of a world waits for a rate limit, before its error is raised."""


class World(Source, ABC):
    """Subclass this to verify something other than an object, a database or a folder.

    Args:
        target: What the tools act on, such as a client or an address. It is kept as `.target`.

    If a write takes a moment to show, set the attribute `lag` to the seconds that it may take.

    >>> class Outbox(World):
    ...     def snapshot(self):
    ...         return {"sent": list(self.target)}
    >>> Outbox(["Hello"]).snapshot()
    {'sent': ['Hello']}
    """

    lag: float = 0.0
    """For how many seconds a check waits for an expected change that does not show yet."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def snapshot(self) -> Any:
        """Read the world as it is now, as data that shares nothing mutable with it.

        >>> from copilot_tools.verify import as_world
        >>> as_world({"tags": ("new",)}).snapshot()
        {'tags': ['new']}
        """

    def copy(self) -> AbstractContextManager["World"]:
        """Make an isolated world like this one, which is thrown away when the block ends.

        Only `replay` and `run_trials` need this.

        >>> from copilot_tools.verify import as_world
        >>> stock = {"tea": 1}
        >>> with as_world(stock).copy() as scratch:
        ...     scratch.target["tea"] = 0
        >>> stock
        {'tea': 1}
        """
        raise TypeError(f"{type(self).__name__} cannot be copied. Give it a `copy` method.")

    def _id(self) -> str:
        """The same for two worlds of this process that watch the same thing."""
        target = getattr(self, "target", self)  # a subclass need not call `__init__`
        name = os.path.abspath(target) if isinstance(target, str | os.PathLike) else str(id(target))
        return hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()

    def _adapt(self, spec: Spec) -> Spec:
        """The spec with its patterns as this kind of world reads them."""
        return spec

    def _read(self, spec: Spec, goals: Sequence[Any], start: Any = None) -> Any:
        """A snapshot, which may leave out what is ignored. `start` is the one to compare it to."""
        return _once_rate_limit_allows(lambda: awaited(self.snapshot()))

    def _parts_and_attached(self) -> tuple[list[str], list[str]]:
        """For a database: the tables that are read as parts of others, and the attached ones."""
        return [], []

    def _read_parts(self, spec: Spec, goals: Sequence[Any]) -> list[Any]:
        """For each `changes`, a state that holds at least what it names. A world may read less."""
        return [self._read(spec, goals)] * len(goals)


def _once_rate_limit_allows(read: Callable[[], Any]) -> Any:
    def is_limited(error: BaseException) -> bool:
        reading = read_error(error)
        is_asked_to_wait = reading.is_temporary and bool(reading.retry_after)
        return reading.kind is Kind.RATE_LIMIT or is_asked_to_wait

    def pause(state: RetryCallState) -> float:
        reading = read_error(state.outcome.exception() if state.outcome else None)
        return reading.retry_after or 0.25 * 2.0**state.attempt_number

    return Retrying(
        retry=retry_if_exception(is_limited),
        wait=pause,
        stop=stop_before_delay(LONGEST_RATE_LIMIT),
        reraise=True,
    )(read)
