"""What every kind of world provides."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..diff.values import Source
from ..spec import Spec


class World(Source, ABC):
    """Subclass this to verify something other than an object, a database or a folder.

    Args:
        target: What the tools act on, such as a client or an address. It is kept as `.target`.

    >>> class Outbox(World):
    ...     def snapshot(self):
    ...         return {"sent": list(self.target)}
    >>> Outbox(["Hello"]).snapshot()
    {'sent': ['Hello']}
    """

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
        return self.snapshot()

    def _parts_and_attached(self) -> tuple[list[str], list[str]]:
        """For a database: the tables that are read as parts of others, and the attached ones."""
        return [], []

    def _read_parts(self, spec: Spec, goals: Sequence[Any]) -> list[Any]:
        """For each `changes`, a state that holds at least what it names. A world may read less."""
        return [self._read(spec, goals)] * len(goals)
