"""Read a state from a JSON or YAML file, a SQLite file or a folder.

Keys compare as text, and a composite key is `"1,2"`. Numbers keep all their digits. In YAML, `NO`,
`0123` and dates stay text.
"""

from pathlib import Path
from typing import Any

from .._documents import MAX_BYTES, read_document, unique_keys
from .diff.details import is_folder
from .diff.values import Bag, details_of, plain, with_details
from .spec import Spec
from .worlds import as_world
from .worlds.folders.world import FolderWorld


def read_state(path: Path, spec: Spec, *, gitignore: bool = False, start: Any = None) -> Any:
    """Keys become text, since JSON has no other way to name row 17 of a table.

    A folder is read as `start` was, if that is one too, and without what the spec ignores.
    """
    if path.is_dir():
        world = FolderWorld(path, gitignore=gitignore)
        return world._read(spec.for_folder(), spec.goals, start if is_folder(start) else None)
    state = as_world(path).snapshot() if _is_sqlite(path) else read_document(path, MAX_BYTES)
    return _text_keys(plain(state))


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        keys = (",".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in value)
        items = unique_keys(list(zip(keys, map(_text_keys, value.values()), strict=True)))
        return with_details(items, details_of(value))
    if isinstance(value, list):
        return (Bag if isinstance(value, Bag) else list)(map(_text_keys, value))
    return value
