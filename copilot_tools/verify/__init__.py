"""Matchers, worlds and replay: the parts of verification that go beyond `verify_state`."""

from .matchers import Anything, Approx, Matcher, NewRecords, OneOf, Regex, Where
from .replays import replay
from .sql import SqlWorld
from .values import ABSENT
from .worlds import World, as_world

__all__ = [
    "ABSENT",
    "Anything",
    "Approx",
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
