"""A folder as a world."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, final

from ...._errors import SetupError
from ...._extras import require
from ...diff.details import GITIGNORE, LEFT_OUT, MODES, NOT_EMPTY
from ...diff.values import ABSENT, details_of, with_details
from ...spec import Spec
from ..base import World
from .gitignore import Gitignore, tracked_files
from .listing import GONE, MAX_TEXT_BYTES, Listing
from .named import Named, files_in

_WALKS = 3


@final
class FolderWorld(World):
    """A folder as a world. Its snapshot is `{relative path: text}`.

    A binary file, or one of over 1 MB, is its size and a digest. Links are not followed.

    Files' owners and times are not compared. What `ignore` covers is neither read nor stored. Old
    texts are kept in memory, so after a resume in another process a changed file is still found,
    but its old text is a placeholder.

    A pattern keeps an ignored file watched only if it ends on that file or folder, so
    `Forbid("**")` does not see `.env`. Ignore lists outside the folder are not read. A new folder
    that ignores itself, such as `.pytest_cache`, must be in your own `.gitignore`.

    Args:
        target: The folder.
        gitignore: Leave out `.git`, and what the `.gitignore` files name when the folder is first
            read. A file that git tracks, or that `changes`, a rule or `redact` names, is still
            watched. It needs the extra `git`.

    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     _ = Path(folder, ".gitignore").write_text("*.log")
    ...     _ = Path(folder, "run.log").write_text("Started.")
    ...     FolderWorld(folder, gitignore=True).snapshot()
    {'.gitignore': '*.log'}
    """

    target: Path

    def __init__(self, target: str | os.PathLike[str], *, gitignore: bool = False) -> None:
        if not os.path.isdir(target):
            raise FileNotFoundError(f"There is no folder at {Path(target).absolute()}.")
        if gitignore:
            require("pathspec", "git")
        super().__init__(Path(target).absolute())  # a tool may change the working directory
        self._uses_gitignore = gitignore
        self._first_patterns: Mapping[str, list[str]] | None = None

    def snapshot(self) -> dict[str, Any]:
        """Read the folder as it is now.

        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     FolderWorld(folder).snapshot()
        {}
        """
        snapshot: dict[str, Any] = self._read(Spec(), [])
        return snapshot

    def _adapt(self, spec: Spec) -> Spec:
        return spec.for_folder()

    def _read(self, spec: Spec, goals: Sequence[Any], start: Any = None) -> Any:
        expected = files_in(goals)
        known = start or ()
        if start is None:
            self._refuse_folders(expected)
            known = tracked_files(self.target) if self._uses_gitignore else ()
        named = Named({**dict.fromkeys(known), **expected}, spec)
        # Not today's patterns, or the work could hide a file by ignoring it.
        patterns = details_of(start).get(GITIGNORE, self._first_patterns)
        for _ in range(_WALKS):
            gitignore = Gitignore(patterns or {}) if self._uses_gitignore else None
            listing = Listing(self.target, spec, named, gitignore)
            listing.walk(reads_gitignore=patterns is None)
            files, modes = self._contents(listing)
            if listing.is_whole and len(modes) == len(listing.entries):
                break
        holders = (key.removesuffix("/").rpartition("/")[0] for key in listing.left_out)
        modes |= {folder + NOT_EMPTY: "" for folder in holders if folder}
        details: dict[str, Any] = {MODES: modes, LEFT_OUT: listing.left_out}
        if gitignore:
            details[GITIGNORE] = self._first_patterns = gitignore.lines
        return with_details(files, details)

    def _contents(self, listing: Listing) -> tuple[dict[str, Any], dict[str, str]]:
        """The contents and the modes of the entries that are still there."""
        files = {}
        modes = {}
        for key, status in sorted(listing.entries.items()):
            with suppress(*GONE):
                if not key.endswith("/"):
                    files[key] = _content(self.target / key, status)
                modes[key] = f"{stat.S_IMODE(status.st_mode):o}"
        return files, modes

    def _refuse_folders(self, expected: Mapping[str, Any]) -> None:
        """Such a key is never in a snapshot, so its deletion would always seem to be made."""
        for name, wanted in expected.items():
            if name == MODES or not (wanted is ABSENT or isinstance(wanted, Mapping)):
                continue
            path = self.target / name
            is_pattern = "*" in name and not os.path.lexists(path)
            if is_pattern or not self._holds(name) or (path.is_dir() and not path.is_symlink()):
                raise SetupError(
                    f"The expectation names {name!r}, which is not the path of a file. Name each "
                    "file by its whole path inside the folder, such as 'src/app.py'."
                )

    def _read_parts(self, spec: Spec, goals: Sequence[Any]) -> list[Any]:
        if not all(type(goal) is dict and MODES not in goal for goal in goals):
            return super()._read_parts(spec, goals)
        files = {}
        for name in filter(self._holds, files_in(goals)):
            with suppress(*GONE):
                status = (self.target / name).lstat()
                if not stat.S_ISDIR(status.st_mode):
                    files[name] = _content(self.target / name, status)
        return [files] * len(goals)

    def _holds(self, name: Any) -> bool:
        """Whether a snapshot could have this key: it stays inside, and follows no link."""
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or "\0" in name:
            return False
        return not any((self.target / parent).is_symlink() for parent in Path(name).parents[:-1])

    @contextmanager
    def copy(self) -> Iterator[World]:
        """Make a scratch copy of the whole folder, with its ignored files.

        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder, FolderWorld(folder).copy() as scratch:
        ...     _ = (scratch.target / "note.txt").write_text("Hello.")
        ...     FolderWorld(folder).snapshot()
        {}
        """
        with TemporaryDirectory() as scratch:
            root = self.target.resolve()
            target = Path(scratch, "copy")
            _refuse_worktrees(root)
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
            yield FolderWorld(target, gitignore=self._uses_gitignore)


def _refuse_worktrees(root: Path) -> None:
    """A `.git` file says where the repository is, and a commit in a copy would go there."""
    for file in filter(Path.is_file, root.rglob(".git")):
        place = Path(file.read_text().removeprefix("gitdir:").strip())
        if place.is_absolute() or not (file.parent / place).resolve().is_relative_to(root):
            raise ValueError(f"Cannot isolate a copy: {file} leads to {place}. Use a clone.")


def _content(path: Path, status: os.stat_result) -> Any:
    if stat.S_ISLNK(status.st_mode):
        return {"link": os.readlink(path)}
    if not stat.S_ISREG(status.st_mode):
        return {"special": stat.filemode(status.st_mode)}
    if status.st_size <= MAX_TEXT_BYTES:
        with suppress(UnicodeDecodeError):
            return path.read_bytes().decode()
    with path.open("rb") as file:
        return {"bytes": status.st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
