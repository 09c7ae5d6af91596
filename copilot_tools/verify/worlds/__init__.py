"""A world is whatever the agent changes: an object, a folder or a database."""

import inspect
import math
import os
import sqlite3
from functools import partial
from typing import Any

from ..diff.values import opened
from .base import World
from .folders.world import FolderWorld
from .objects import FunctionWorld, ObjectWorld
from .sql import SqlWorld, is_engine


def as_world(source: Any, *, lag: float | None = None) -> World:
    """Make the `World` that `world=source` stands for, to see or copy what is compared.

    Args:
        source: A `World`; a folder or a SQLite file; a database URL, engine or `sqlite3`
            connection; a plain or async function that returns the data; or any other Python object.
        lag: For how many seconds a check waits for an expected change that does not show yet. The
            default is 3 for a function, and 0 for the rest.

    >>> as_world({"A17": {"status": "paid"}}).snapshot()
    {'A17': {'status': 'paid'}}
    """
    world = _world_of(source)
    if lag is not None:
        if type(lag) not in (int, float) or not 0 <= lag < math.inf:
            raise ValueError(f"lag must be a number of seconds, not {lag!r}.")
        world.lag = lag
    return world


def _world_of(source: Any) -> World:
    if isinstance(source, World):
        return source
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        return FolderWorld(source)
    if isinstance(source, str | os.PathLike | sqlite3.Connection) or is_engine(source):
        return SqlWorld(source)
    if inspect.isroutine(source) or isinstance(source, partial):
        return FunctionWorld(source)
    if not isinstance(opened(source), dict | list):
        raise TypeError(f"A world must be something that can change, not {source!r}.")
    return ObjectWorld(source)
