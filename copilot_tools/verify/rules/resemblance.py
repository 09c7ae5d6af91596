"""Whether a pattern that selects nothing was probably meant for some real path."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from ..diff.paths import Path, Selector

_UNRELATED = {(".env", ".venv"), (".env", "venv"), (".env", "env")}
"""These are a letter apart in many checkouts, and nobody writes the first for the second."""


def nearly_named(selector: Selector, paths: Iterable[Path]) -> Path | None:
    """The first of `paths` that the pattern would select but for a slip."""
    readings = [reading for reading in map(_trimmed, _readings(selector)) if reading]
    # `./name` says that no deeper file is meant.
    is_anchored = selector.in_folder and selector.text.startswith("./")
    tops = set[str]()
    with_extra_start = dict[str, Path]()
    for path in paths:
        keys = _keys_of(path, selector)
        tops.add(keys[0])
        for reading in readings:
            if is_anchored and len(keys) != len(reading):
                continue
            if _resembles(reading, keys, in_folder=selector.in_folder):
                return path
            if _has_extra_start(reading, keys):
                with_extra_start.setdefault(reading[0], path)
    return next((path for first, path in with_extra_start.items() if first not in tops), None)


def _readings(selector: Selector) -> list[list[str]]:
    """The keys that the writer may have had in mind, who may have taken dots for slashes."""
    if not selector.in_folder:
        return [re.split(r"[./]", ".".join(selector.keys))]
    path = selector.file_path if isinstance(selector.pattern, str) else "/".join(selector.keys)
    dots = path.count(".")
    slashed = (re.sub(r"(?<=\w)\.", "/", path, count=count) for count in range(1, dots + 1))
    return [text.split("/") for text in dict.fromkeys([path, *slashed])]


def _keys_of(path: Path, selector: Selector) -> list[str]:
    if selector.in_folder:
        return str(path[0]).removesuffix("/").split("/")
    return re.split(r"[./]", ".".join(map(str, path)))


def _trimmed(reading: list[str]) -> list[str]:
    while reading and _is_wildcard(reading[-1]):
        reading = reading[:-1]
    return reading


def _is_wildcard(key: str) -> bool:
    return not key.strip("*")


def _resembles(reading: Sequence[str], keys: Sequence[str], *, in_folder: bool) -> bool:
    """Whether the pattern's names are among the keys, in order, each as it is or misspelt."""
    *parents, last = (key for key in reading if not _is_wildcard(key))
    is_aligned = len(reading) == len(keys) or "**" in reading
    # One name that is both misspelt and at another depth is more likely another thing.
    if not (_is_same(last, keys[-1]) or is_aligned or parents):
        return False
    if not _is_near(last, keys[-1], in_folder):
        return False
    if len(reading) == len(keys) and all(map(_stands_for, reading, keys)):
        return True
    rest = iter(keys[:-1])
    return all(any(_is_near(name, key, in_folder) for key in rest) for name in parents)


def _stands_for(name: str, key: str) -> bool:
    """Whether the name is the key, or a word such as `<id>` where `*` was meant."""
    return _is_same(name, key) or _letters(name) in ("id", "key")


def _has_extra_start(reading: Sequence[str], keys: Sequence[str]) -> bool:
    """Whether the pattern is the keys with something before them, such as the folder's name."""
    rest = reading[-len(keys) :]
    if len(reading) <= len(keys) or "*" in reading[0] + rest[0]:
        return False
    return all(map(_is_same, rest, keys))


@lru_cache(4096)
def _is_same(name: str, key: str) -> bool:
    """Whether the two differ at most in case and punctuation."""
    if "*" in name:
        return fnmatchcase(key.casefold(), name.casefold())
    return (name, key) not in _UNRELATED and _letters(name) == _letters(key)


def _is_near(name: str, key: str, in_folder: bool) -> bool:
    """Whether the name is the key, misspelt or cut short."""
    if is_misspelling(name, key):
        return True
    if "*" in name or _digits(name) != _digits(key):
        return False
    if in_folder:
        return "." not in name and name == key.rpartition(".")[0]
    return set() < _words(name) < _words(key)


@lru_cache(4096)
def is_misspelling(name: str, key: str) -> bool:
    """Whether the two are the same, or a letter or two apart. Other digits make another id."""
    if _is_same(name, key):
        return True
    if "*" in name or _digits(name) != _digits(key) or (name, key) in _UNRELATED:
        return False
    ours, theirs = (re.sub("ies$", "y", _letters(text)) for text in (name, key))
    length = max(len(ours), len(theirs))
    if min(len(ours), len(theirs)) < 3 or abs(len(ours) - len(theirs)) > 2:
        return False
    edits = _edit_distance(ours, theirs)
    are_swapped = edits == 2 and sorted(ours) == sorted(theirs)
    return are_swapped or edits <= min(2, length // 4)


def _edit_distance(one: str, other: str) -> int:
    row = list(range(len(other) + 1))
    for number, letter in enumerate(one, 1):
        above = row
        row = [number]
        for index, theirs in enumerate(other):
            row.append(min(row[-1] + 1, above[index + 1] + 1, above[index] + (letter != theirs)))
    return row[-1]


@lru_cache(4096)
def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


@lru_cache(4096)
def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold()) or text


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()))
