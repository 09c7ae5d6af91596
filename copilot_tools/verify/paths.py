"""Paths into a state, and the wildcard patterns that select them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]
PathPattern: TypeAlias = str | tuple[Any, ...]
# Mapping keys are invariant, so a `dict[str, str]` would not pass for `Mapping[PathPattern, str]`.
Ignore: TypeAlias = Mapping[Any, str]
Unordered: TypeAlias = Mapping[Any, str | None] | Iterable[PathPattern]

_PLAIN_KEY = re.compile(r"[\w\-/<> ]+")


def show_path(path: Path) -> str:
    text = ""
    for key in path:
        if isinstance(key, str) and _PLAIN_KEY.fullmatch(key):
            text += f".{key}" if text else key
        else:
            text += f"[{key!r}]"
    return text or "the top level"


class Selector:
    """`*` stands for any part of one key, and `**` for any number of keys.

    In a string, a dot separates keys or is part of one. A tuple gives the keys exactly.
    """

    def __init__(self, pattern: PathPattern) -> None:
        if not pattern or not isinstance(pattern, str | tuple):
            raise ValueError(f"A path pattern is a string or a tuple of keys, not {pattern!r}.")
        dotted = isinstance(pattern, str)
        keys = pattern.split(".") if isinstance(pattern, str) else [str(key) for key in pattern]
        self.text = pattern if isinstance(pattern, str) else show_path(pattern)
        self.depth = None if "**" in keys else len(keys)
        parts = [
            "(?:\0[^\0]*)*"
            if key == "**"
            else ("[\0.]" if dotted and index and keys[index - 1] != "**" else "\0")
            + "[^\0]*".join(map(re.escape, key.split("*")))
            for index, key in enumerate(keys)
        ]
        self._regex = re.compile("".join(parts))

    def selects(self, path: Path) -> bool:
        return self._regex.fullmatch("".join(f"\0{key}" for key in path)) is not None


class Rules:
    """Which paths are ignored and why, and which lists have no order."""

    def __init__(self, ignore: Ignore | None = None, unordered: Unordered | None = None) -> None:
        if not isinstance(ignore, Mapping | None):
            raise TypeError('`ignore` maps each path to its reason: {"*.updated_at": "a clock"}.')
        for pattern, reason in (ignore or {}).items():
            if not isinstance(reason, str) or not reason.strip():
                raise ValueError(f"Give a reason for ignoring {pattern!r}.")
        if isinstance(unordered, str):
            unordered = [unordered]
        keys = unordered if isinstance(unordered, Mapping) else dict.fromkeys(unordered or ())
        self.reasons = {Selector(pattern): reason for pattern, reason in (ignore or {}).items()}
        self._keys = {Selector(pattern): key for pattern, key in keys.items()}

    def ignoring(self, path: Path) -> Selector | None:
        return next((rule for rule in self.reasons if rule.selects(path)), None)

    def is_unordered(self, path: Path) -> bool:
        return any(rule.selects(path) for rule in self._keys)

    def key_field(self, path: Path) -> str | None:
        return next((key for rule, key in self._keys.items() if key and rule.selects(path)), None)
