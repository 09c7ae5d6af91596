"""A folder as a world."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..diff.details import MODES
from ..diff.values import with_details
from .base import World

_MAX_TEXT_BYTES = 1_000_000
_LISTINGS = 3
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FolderWorld(World):
    """Each file by its relative path: its text, or its size and digest if large or binary."""

    target: Path

    def snapshot(self) -> dict[str, Any]:
        files: dict[str, Any] = {}
        modes: dict[str, str] = {}
        folders = [""]
        for folder in folders:
            for name, (mode, content) in self._listing(folder).items():
                if stat.S_ISDIR(mode):
                    folders.append(name := f"{name}/")
                else:
                    files[name] = content
                modes[name] = f"{stat.S_IMODE(mode):o}"
        snapshot: dict[str, Any] = with_details(dict(sorted(files.items())), {MODES: modes})
        return snapshot

    def _listing(self, folder: str) -> dict[str, tuple[int, Any]]:
        """A file that goes during the read may have been renamed, so the folder is listed again."""
        found: dict[str, tuple[int, Any]] = {}
        for _ in range(_LISTINGS):
            try:
                names = [folder + name for name in os.listdir(self.target / folder)]
            except _GONE:
                if not folder:
                    raise
                return {}
            entries = {name: found.get(name) or self._entry(name) for name in names}
            found = {name: entry for name, entry in entries.items() if entry}
            if len(found) == len(entries):
                break
        return found

    def _entry(self, name: str) -> tuple[int, Any] | None:
        """The mode and content of a file, or `None` if it is not there."""
        path = self.target / name
        try:
            mode = path.lstat().st_mode
            return mode, None if stat.S_ISDIR(mode) else _content(path, mode)
        except _GONE:
            return None

    def _read_parts(self, goals: Sequence[Any], *, exact: bool) -> list[Any]:
        if not all(type(goal) is dict and MODES not in goal for goal in goals):
            return super()._read_parts(goals, exact=exact)
        entries = {name: self._entry(name) for goal in goals for name in goal if self._holds(name)}
        files = {
            name: entry[1] for name, entry in entries.items() if entry and entry[1] is not None
        }
        return [files] * len(goals)

    def _holds(self, name: Any) -> bool:
        """Whether a snapshot could have this key: it stays inside, and follows no link."""
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            return False
        return not any((self.target / parent).is_symlink() for parent in Path(name).parents[:-1])

    @contextmanager
    def copy(self) -> Iterator[World]:
        with TemporaryDirectory() as scratch:
            root = self.target.resolve()
            target = Path(scratch, "copy")
            shutil.copytree(root, target, symlinks=True)
            for link in (path for path in target.rglob("*") if path.is_symlink()):
                # A write through a link must not reach the original, or anything else outside.
                name = link.relative_to(target)
                original = (root / name).resolve()
                if not original.is_relative_to(root):
                    raise ValueError(f"Cannot isolate a copy: the link {name} leads out of {root}.")
                if not link.resolve().is_relative_to(target.resolve()):
                    link.unlink()
                    link.symlink_to(os.path.relpath(original, (root / name).parent))
            yield FolderWorld(target)


def _content(path: Path, mode: int) -> Any:
    if stat.S_ISLNK(mode):
        return {"link": os.readlink(path)}
    if not stat.S_ISREG(mode):
        return {"special": stat.filemode(mode)}
    size = path.stat().st_size
    if size <= _MAX_TEXT_BYTES:
        try:
            return path.read_bytes().decode()
        except UnicodeDecodeError:
            pass
    with path.open("rb") as file:
        return {"bytes": size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
