"""List the files of a folder that are watched, within limits, and without reading any."""

import os
import stat
from collections import Counter, deque
from enum import Enum, auto
from pathlib import Path

from ...spec import Spec
from .gitignore import Gitignore
from .named import Named

MAX_ENTRIES = 200_000
MAX_TEXT_BYTES = 1_000_000
"""A larger file is not held in memory."""
MAX_HELD_BYTES = 500_000_000
MAX_READ_BYTES = 20_000_000_000
GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class _Place(Enum):
    WATCHED = auto()  # what git ignores in it is left out
    IGNORED = auto()  # git ignores it, and it is searched for files that are named
    NAMED = auto()  # git ignores it, but it is named, and so is all that is in it


class Listing:
    """One walk through a folder. A subfolder's key ends with a slash."""

    def __init__(self, root: Path, spec: Spec, named: Named, gitignore: Gitignore | None) -> None:
        self.entries: dict[str, os.stat_result] = {}
        self.left_out: list[str] = []
        self.is_whole = True
        """It is false if something went during the walk. That may have been renamed."""
        self._root = root
        self._spec = spec
        self._named = named
        self._gitignore = gitignore
        self._held = 0
        self._read = 0

    def walk(self, *, reads_gitignore: bool) -> None:
        folders = deque([("", _Place.WATCHED)])
        while folders:
            folder, place = folders.popleft()
            if self._gitignore and reads_gitignore and place is _Place.WATCHED:
                self._gitignore.read(self._root, folder)
            for key, status in self._children(folder):
                if self._spec.ignored and self._spec.ignoring((key,)):
                    self.left_out.append(key)
                    continue
                own = self._place_of(key, place)
                if own is not _Place.IGNORED:
                    self._add(key, status)
                elif place is _Place.WATCHED:
                    self.left_out.append(key)
                is_searched = own is not _Place.IGNORED or self._named.may_be_inside(key)
                if key.endswith("/") and is_searched:
                    folders.append((key, own))

    def _children(self, folder: str) -> list[tuple[str, os.stat_result]]:
        children = []
        try:
            names = os.listdir(self._root / folder)
        except GONE:
            if not folder:
                raise
            names = []
            self.is_whole = False
        for name in names:
            try:
                status = os.lstat(os.path.join(self._root, folder, name))
            except GONE:
                self.is_whole = False
                continue
            slash = "/" if stat.S_ISDIR(status.st_mode) else ""
            children.append((folder + name + slash, status))
        return children

    def _place_of(self, key: str, around: _Place) -> _Place:
        if self._gitignore is None or around is _Place.NAMED:
            return around
        if around is _Place.WATCHED and not self._gitignore.covers(key):
            return _Place.WATCHED
        return _Place.NAMED if key.removesuffix("/") in self._named else _Place.IGNORED

    def _add(self, key: str, status: os.stat_result) -> None:
        self.entries[key] = status
        size = _size(status)
        self._read += size
        self._held += size if size <= MAX_TEXT_BYTES else 0
        if len(self.entries) > MAX_ENTRIES:
            raise self._too_large(f"{MAX_ENTRIES:,} files and folders", by_size=False)
        if self._held > MAX_HELD_BYTES:
            raise self._too_large(f"{MAX_HELD_BYTES:,} bytes in small files", by_size=True)
        if self._read > MAX_READ_BYTES:
            raise self._too_large(f"{MAX_READ_BYTES:,} bytes", by_size=True)

    def _too_large(self, limit: str, *, by_size: bool) -> ValueError:
        shares = Counter[str]()
        for key, status in self.entries.items():
            shares[key.partition("/")[0]] += _size(status) if by_size else 1
        ((largest, _),) = shares.most_common(1)
        return ValueError(
            f"The folder {self._root} holds more than {limit}, which is the limit. Its largest "
            f"part is {largest!r}. Leave out what does not matter, with `ignore` or `gitignore`."
        )


def _size(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
