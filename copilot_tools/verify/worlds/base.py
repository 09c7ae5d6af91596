"""What every kind of world provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any


class World(ABC):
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

    def _parts_and_attached(self) -> tuple[list[str], list[str]]:
        """For a database: the tables that are read as parts of others, and the attached ones."""
        return [], []

    def _read_parts(self, goals: Sequence[Any], *, exact: bool) -> list[Any]:
        """For each `changes`, a state that holds at least what it names. A world may read less.

        `exact` says that no field is ignored, so a new record has all of its literal values.
        """
        return [self.snapshot()] * len(goals)
