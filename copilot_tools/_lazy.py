"""Import a package's public names when they are first used, so that nobody pays for the rest."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any


def import_name(package: str, homes: Mapping[str, Sequence[str]], name: str) -> Any:
    """For a package's `__getattr__`. `homes` gives the names that each of its modules defines."""
    for module, names in homes.items():
        if name in names:
            value = getattr(import_module(module, package), name)
            setattr(sys.modules[package], name, value)
            return value
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
