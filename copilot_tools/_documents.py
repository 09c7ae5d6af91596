"""Read JSON and YAML files as editors save them, within limits."""

import codecs
import json
import re
from decimal import Decimal, InvalidOperation
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ._extras import require
from ._text import shorten

MAX_BYTES = 500_000_000
# A YAML parser needs about a kilobyte of memory for each value, and is 100 times slower.
_MAX_YAML_BYTES = 5_000_000
_MAX_YAML_VALUES = 1_000_000
_MAX_EXPANDED_CHARACTERS = 10_000_000


def read_text(path: Path, limit: int) -> str:
    with path.open("rb") as file:
        data = file.read(limit + 1) if path.stat().st_size <= limit else None
    if data is None or len(data) > limit:
        raise ValueError(f"the file is larger than the limit of {limit:,} bytes")
    try:
        return data.decode(json.detect_encoding(data)).lstrip(codecs.BOM_UTF8.decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read_document(path: Path, limit: int) -> Any:
    """Parse a YAML file, or any other as JSON. Numbers keep all their digits."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    text = read_text(path, min(limit, _MAX_YAML_BYTES) if is_yaml else limit)
    if not text.strip():
        raise ValueError("the file is empty")
    if is_yaml:
        return read_yaml(text, exact=True)
    return json.loads(text, object_pairs_hook=unique_keys, parse_float=exact_number)


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Parsers keep the last of two equal keys, which would hide the first."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def exact_number(text: str) -> float | Decimal:
    """A float, unless that would lose digits."""
    number = float(text)
    if repr(number) == text:
        return number
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError(f"the exponent of {shorten(text, 40)} is too large") from None
    return number if Decimal(repr(number)) == exact else exact


def read_yaml(text: str, *, exact: bool = False) -> Any:
    """Parse one YAML document. If `exact`, a number too long for a float becomes a `Decimal`."""
    first, *others = read_yaml_documents(text, exact=exact)
    if others:
        raise ValueError(f"expected a single document in the YAML, and found {len(others) + 1}")
    return first


def read_yaml_documents(text: str, *, exact: bool = False) -> list[Any]:
    """Parse each document of a YAML file. There is at least one."""
    yaml = require("yaml", "yaml")
    try:
        loader = _loader(exact)(text)
        documents = []
        sizes: list[_Size] = []
        while loader.check_node():
            root = loader.get_node()
            sizes = [_total([*sizes, _measure(root, {})])]
            documents.append(loader.construct_document(root))
        if not documents:
            raise ValueError("the file is empty")
        return documents
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
    except (KeyError, AttributeError, IndexError, TypeError, ArithmeticError) as error:
        raise ValueError(f"not valid YAML: a value does not fit its tag ({error})") from None
    except RecursionError:
        raise ValueError("the YAML has a cycle, or is nested too deeply") from None


@cache
def _loader(exact: bool) -> Any:
    """YAML 1.2 scalars. PyYAML's own read `NO` as false, `0123` as 83 and `12:30` as 750."""
    safe = require("yaml", "yaml").SafeLoader

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        self.count += 1  # as it reads, so that it stops before the memory is used up
        _total([_Size(self.count, 0)])
        return safe.compose_node(self, parent, index)

    members = {"yaml_implicit_resolvers": {}, "count": 0, "compose_node": compose_node}
    loader: Any = type("Loader", (safe,), members)
    for tag, pattern in {
        "null": "~|null|Null|NULL|",
        "bool": "true|True|TRUE|false|False|FALSE",
        "int": "[-+]?(0|[1-9][0-9]*)",
        "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
        "merge": "<<",
    }.items():
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    if exact:
        loader.add_constructor("tag:yaml.org,2002:float", _exact_float)
    return loader


def _exact_float(loader: Any, node: Any) -> Any:
    number = loader.construct_yaml_float(node)
    return exact_number(node.value) if node.value[-1].isdigit() else number


class _Size(NamedTuple):
    values: int
    characters: int


def _total(sizes: list[_Size]) -> _Size:
    """Their sum. It raises if that is past a limit."""
    total = _Size(*map(sum, zip(*sizes, strict=True)))
    if total.values > _MAX_YAML_VALUES:
        raise ValueError(f"the YAML expands to more than {_MAX_YAML_VALUES:,} values")
    if total.characters > _MAX_EXPANDED_CHARACTERS:
        raise ValueError(f"the YAML expands to more than {_MAX_EXPANDED_CHARACTERS:,} characters")
    return total


def _measure(node: Any, sizes: dict[int, _Size]) -> _Size:
    """The size of a node as its aliases would expand it, without expanding them."""
    if node.id == "scalar":
        return _Size(1, len(node.value))
    if id(node) not in sizes:
        children = node.value
        if node.id == "mapping":
            unique_keys([(key.value, None) for key, _ in children if key.id == "scalar"])
            children = [part for pair in children for part in pair]
        sizes[id(node)] = _total([_Size(1, 0), *(_measure(child, sizes) for child in children)])
    return sizes[id(node)]
