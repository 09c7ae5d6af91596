"""A world is whatever the agent changes. It gives snapshots, and fresh copies of itself."""

import copy
import hashlib
import inspect
import os
import shutil
import sqlite3
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .values import opened, plain

_MAX_TEXT_BYTES = 1_000_000


class World(ABC):
    """Subclass this to verify something other than an object, a database or a folder.

    >>> class Inbox(World):
    ...     def snapshot(self): return {"sent": list(self.target.sent)}
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        """What tools act on: the object, the database's address, the folder."""

    @abstractmethod
    def snapshot(self) -> Any:
        """The world as it is now, as data that shares nothing mutable with it."""

    def copy(self) -> AbstractContextManager["World"]:
        """An isolated world like this one, which is thrown away when the block ends."""
        raise TypeError(f"{type(self).__name__} cannot be copied. Give it a `copy` method.")


class ObjectWorld(World):
    def snapshot(self) -> Any:
        return plain(self.target)

    @contextmanager
    def copy(self) -> Iterator[World]:
        yield ObjectWorld(copy.deepcopy(self.target))


class FunctionWorld(World):
    target: Callable[[], Any]

    def snapshot(self) -> Any:
        return plain(self.target())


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
                original = (root / link.relative_to(target)).resolve()
                if not original.is_relative_to(root):
                    raise ValueError(
                        f"Cannot make an isolated copy: the link {link.relative_to(target)} "
                        f"leads out of {self.target}."
                    )
                if not link.resolve().is_relative_to(target.resolve()):
                    link.unlink()
                    link.symlink_to(
                        os.path.relpath(target / original.relative_to(root), link.parent)
                    )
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


def as_world(source: Any) -> World:
    """The world for whatever `world=` takes.

    That is a `World`; a folder or a SQLite file; a database URL, engine or `sqlite3` connection;
    a function that returns the data; or any other Python object.

    >>> as_world({"A17": {"status": "paid"}}).snapshot()
    {'A17': {'status': 'paid'}}
    """
    from .sql import SqlWorld, is_engine

    if isinstance(source, World):
        return source
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        return FolderWorld(Path(source))
    if isinstance(source, str | os.PathLike | sqlite3.Connection) or is_engine(source):
        return SqlWorld(source)
    if inspect.isroutine(source) or isinstance(source, partial):
        return FunctionWorld(source)
    if not isinstance(opened(source), dict | list):
        raise TypeError(f"A world must be something that can change, not {source!r}.")
    return ObjectWorld(source)
