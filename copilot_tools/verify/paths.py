"""Paths into a state, and the wildcard patterns that select them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]
PathPattern: TypeAlias = str | tuple[Any, ...]
# Mapping keys are invariant, so a `dict[str, str]` would not pass for `Mapping[PathPattern, str]`.
Ignore: TypeAlias = Mapping[Any, str]
Unordered: TypeAlias = Mapping[Any, str | None] | Iterable[PathPattern]
Redact: TypeAlias = Iterable[PathPattern]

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
        self.pattern = pattern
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


def selectors(patterns: Iterable[PathPattern | Selector]) -> list[Selector]:
    """Compile patterns. One bare string is one pattern, not a list of letters."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    return [item if isinstance(item, Selector) else Selector(item) for item in listed]
