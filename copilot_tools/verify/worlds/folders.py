"""A folder as a world."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .base import World

_MAX_TEXT_BYTES = 1_000_000


class FolderWorld(World):
    """Each file by its relative path: its text, or its size and digest if large or binary."""

    target: Path

    def snapshot(self) -> dict[str, Any]:
        files = {}
        folders = [self.target]
        while folders:
            for path in folders.pop().iterdir():
                mode = path.lstat().st_mode
                if stat.S_ISDIR(mode):
                    folders.append(path)
                else:
                    files[path.relative_to(self.target).as_posix()] = _content(path, mode)
        return dict(sorted(files.items()))

    @contextmanager
    def copy(self) -> Iterator[World]:
        with TemporaryDirectory() as scratch:
            root, target = self.target.resolve(), Path(scratch, "copy")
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
