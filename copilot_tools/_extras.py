"""Import an optional dependency, or say how to get it."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        install = f"pip install 'langgraph-copilot-tools[{extra}]'"
        raise ImportError(f"This needs {error.name}: {install}") from None
