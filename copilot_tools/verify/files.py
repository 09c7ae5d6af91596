"""Read a state from a JSON or YAML file, a SQLite file or a folder."""

from pathlib import Path
from typing import Any

from .._documents import MAX_BYTES, read_document, unique_keys
from .diff.values import Bag, details_of, plain, with_details
from .worlds import as_world


def read_state(path: Path) -> Any:
    """Keys become text, since JSON has no other way to name row 17 of a table."""
    return _text_keys(plain(_read(path)))


def _read(path: Path) -> Any:
    if path.is_dir() or _is_sqlite(path):
        return as_world(path).snapshot()
    return read_document(path, MAX_BYTES)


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
