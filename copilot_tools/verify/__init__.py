"""Matchers, rules, worlds and replay: the parts of verification that go beyond `verify_state`."""

from .diff.values import ABSENT
from .expect.changes import Change
from .expect.matchers import Anything, Approx, Matcher, NewRecords, Number, OneOf, Regex, Where
from .replays import replay
from .rules.kinds import Allow, Ask, AtLeast, AtMost, Forbid, Only, Require
from .rules.suggestions import SuggestedRules, suggest_rules
from .worlds import as_world
from .worlds.base import World
from .worlds.folders.world import FolderWorld
from .worlds.sql import SqlWorld

__all__ = [
    "ABSENT",
    "Allow",
    "Anything",
    "Approx",
    "Ask",
    "AtLeast",
    "AtMost",
    "Change",
    "FolderWorld",
    "Forbid",
    "Matcher",
    "NewRecords",
    "Number",
    "OneOf",
    "Only",
    "Regex",
    "Require",
    "SqlWorld",
    "SuggestedRules",
    "Where",
    "World",
    "as_world",
    "replay",
    "suggest_rules",
]
