"""What git leaves out of a checkout."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...._extras import require

_MAX_BYTES = 1_000_000
# Git asks about one entry at a time, and pathspec also matches the folders above it. With this at
# the end of both a pattern and a path, only the entry itself can match.
_END = "\x01"


class Gitignore:
    """`.git`, and the patterns of a checkout's `.gitignore` files."""

    def __init__(self, lines: Mapping[str, list[str]]) -> None:
        self.lines: dict[str, list[str]] = {}
        """The patterns of each folder that has any. A folder is "" or ends with a slash."""
        self._for_files: dict[str, Any] = {}
        self._for_folders: dict[str, Any] = {}
        for folder, own in lines.items():
            self._add(folder, own)

    def read(self, root: Path, folder: str) -> None:
        """Add the patterns of the folder's `.gitignore`, if it has one."""
        file = root / folder / ".gitignore"
        if file.is_symlink() or not file.is_file():
            return
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{file} is larger than the limit of {_MAX_BYTES:,} bytes.")
        lines = file.read_text("utf-8-sig", "surrogateescape").split("\n")
        self._add(folder, [line for line in lines if line.strip() and not line.startswith("#")])

    def _add(self, folder: str, lines: list[str]) -> None:
        self.lines[folder] = lines
        trimmed = [re.sub(r"(?<!\\) +$", "", line) for line in lines]
        self._for_files[folder] = _compiled(line for line in trimmed if not line.endswith("/"))
        self._for_folders[folder] = _compiled(line.removesuffix("/") for line in trimmed)

    def covers(self, key: str) -> bool:
        """Whether git leaves out this file, or this folder if `key` ends with a slash."""
        name = key.removesuffix("/")
        parts = name.split("/")
        if parts[-1] == ".git":
            return True
        specs = self._for_files if name == key else self._for_folders
        for depth in reversed(range(len(parts))):  # the nearest file decides
            folder = "".join(f"{part}/" for part in parts[:depth])
            if folder in specs:
                verdict = specs[folder].check_file(name.removeprefix(folder) + _END).include
                if verdict is not None:
                    return bool(verdict)
        return False


def tracked_files(root: Path) -> list[str]:
    """The files that git tracks, and so never ignores. Without git or a repository, none."""
    # The first setting keeps git from running a program that the checkout names.
    settings = ["-c", "core.fsmonitor=false", "-c", "safe.directory=*"]
    with suppress(FileNotFoundError):
        done = subprocess.run(["git", *settings, "-C", root, "ls-files", "-z"], capture_output=True)
        return os.fsdecode(done.stdout).split("\0")[:-1]
    return []


def _compiled(lines: Iterable[str]) -> Any:
    kind = require("pathspec", "git").GitIgnoreSpec
    patterns = []
    for line in lines:
        with suppress(ValueError, re.error):  # in git, a line that is no pattern matches nothing
            whole = re.sub(r"/\*\*$", "/**/*", line) + _END
            patterns += kind.from_lines([whole]).patterns
    return kind(patterns)
