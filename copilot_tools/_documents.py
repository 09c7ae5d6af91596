"""Read JSON and YAML files as editors save them, within limits."""

import codecs
import json
import re
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

from ._extras import require

MAX_BYTES = 500_000_000
_MAX_YAML_VALUES = 20_000_000
_TOO_MANY = f"the YAML expands to more than {_MAX_YAML_VALUES:,} values"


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
    text = read_text(path, limit)
    if not text.strip():
        raise ValueError("the file is empty")
    if path.suffix.lower() in (".yaml", ".yml"):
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
    return (
        number if repr(number) == text or Decimal(repr(number)) == Decimal(text) else Decimal(text)
    )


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
        size = 0
        while loader.check_node():
            size += _measure(root := loader.get_node(), {})
            if size > _MAX_YAML_VALUES:
                raise ValueError(_TOO_MANY)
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
    loader: Any = type("Loader", (safe,), {"yaml_implicit_resolvers": {}})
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


def _measure(node: Any, sizes: dict[int, int]) -> int:
    """Count values as aliases would expand them, without expanding them."""
    if id(node) not in sizes:
        children = node.value if isinstance(node.value, list) else []
        if node.id == "mapping":
            unique_keys([(key.value, None) for key, _ in children if key.id == "scalar"])
            children = [part for pair in children for part in pair]
        sizes[id(node)] = 1 + sum(_measure(child, sizes) for child in children)
        if sizes[id(node)] > _MAX_YAML_VALUES:
            raise ValueError(_TOO_MANY)
    return sizes[id(node)]
