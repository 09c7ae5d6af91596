"""Matchers, worlds and replay: the parts of verification that go beyond `verify_state`."""

from .changes import Change
from .matchers import Anything, Approx, Matcher, NewRecords, OneOf, Regex, Where
from .replays import replay
from .values import ABSENT
from .worlds import as_world
from .worlds.base import World
from .worlds.sql import SqlWorld

__all__ = [
    "ABSENT",
    "Anything",
    "Approx",
    "Change",
    "Matcher",
    "NewRecords",
    "OneOf",
    "Regex",
    "SqlWorld",
    "Where",
    "World",
    "as_world",
    "replay",
]
