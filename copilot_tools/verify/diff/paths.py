"""Paths into a state, and the wildcard patterns that select them."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from ..._effects import EFFECTS, effect_of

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


def path_text(path: Path) -> str:
    """A path in the form that a `Selector` matches."""
    return "\0%s" * len(path) % path


def _wildcards(text: str) -> str:
    return "[^\0]*".join(map(re.escape, text.split("*")))


def as_pattern(given: Any) -> PathPattern:
    """A pattern as it is, or the one that selects each call of an effect."""
    if effect := effect_of(given):
        return EFFECTS, effect.name, "*"
    if not given or not isinstance(given, str | tuple):
        raise ValueError(
            f"A path pattern is a string, a tuple of keys or an `effect`, not {given!r}."
        )
    return given


class Selector:
    """`*` stands for any part of one key, and `**` for any number of keys.

    In a string, a dot separates keys or is part of one. A tuple gives the keys exactly. With
    `has_globs`, `**/` in a file's path also stands for no folder at all, as in a shell. With
    `in_folder`, the keys are files' paths, and a folder's name selects all that is in it.
    """

    def __init__(
        self, pattern: PathPattern, *, has_globs: bool = False, in_folder: bool = False
    ) -> None:
        pattern = as_pattern(pattern)
        dotted = isinstance(pattern, str)
        keys = [pattern] if isinstance(pattern, str) else [str(key) for key in pattern]
        if in_folder:
            keys[0] = keys[0].removeprefix("./").rstrip("/")
        if dotted:
            keys = keys[0].split(".")
        self.in_folder = in_folder
        self.pattern = pattern
        self.text = pattern if isinstance(pattern, str) else show_path(pattern)
        self.keys = keys
        self.is_for_calls = keys[0] == EFFECTS
        self.depth = None if "**" in keys else len(keys)
        self.least_depth = keys.index("**") if "**" in keys else len(keys)
        self._parts = [
            "(?:\0[^\0]*)*"
            if key == "**"
            else ("[\0.]" if dotted and index and keys[index - 1] != "**" else "\0")
            + "(?:[^\0]*/)?".join(map(_wildcards, key.split("**/") if has_globs else [key]))
            for index, key in enumerate(keys)
        ]

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        inside = "(?:/[^\0]*)?" if self.in_folder else ""
        return re.compile("".join(self._parts) + inside)

    @cached_property
    def for_folder(self) -> "Selector":
        """The same pattern, as it is read where the world is a folder."""
        return self if self.in_folder else Selector(self.pattern, has_globs=True, in_folder=True)

    @property
    def file_path(self) -> str:
        """In a folder: the part of the pattern that stands for a file's path."""
        return ".".join(self.keys) if isinstance(self.pattern, str) else self.keys[0]

    def selects(self, path: Path) -> bool:
        return self._regex.fullmatch(path_text(path)) is not None

    @cached_property
    def covers(self) -> Callable[[str], re.Match[str] | None]:
        """Given a `path_text`: whether that path is selected, or is below one that is."""
        return re.compile(f"{self._regex.pattern}(?![^\0])").match

    @cached_property
    def leads_on(self) -> Callable[[str], re.Match[str] | None]:
        """Given a `path_text`: whether that path is selected, or one below it could be."""
        starts = ("".join(self._parts[:length]) for length in range(len(self._parts) + 1))
        return re.compile("|".join(starts)).fullmatch

    def selected_part(self, path: Path) -> Path:
        """The longest start of a covered path that is selected."""
        found = self.covers(path_text(path))
        return path[: found[0].count("\0")] if found else path


def selectors(patterns: Iterable[PathPattern | Selector]) -> list[Selector]:
    """Compile patterns. One bare string is one pattern, not a list of letters."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    return [item if isinstance(item, Selector) else Selector(item) for item in listed]
