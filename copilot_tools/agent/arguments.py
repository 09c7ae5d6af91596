"""Read the task tool's arguments in whatever form a model has sent them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .._text import shorten, some

MODES = ("add_tasks", "get_next", "mark_done", "mark_failed", "cancel", "status")
NAMES = ("mode", "new_tasks", "note", "task")
_USAGE = f"Valid modes: {', '.join(MODES)}. add_tasks needs new_tasks, a list of task titles."
_MOST_WRAPPINGS = 6


class Mistake(Exception):
    """A call of the task tool cannot be carried out. The message is for the model."""


class Arguments(NamedTuple):
    """One call's arguments."""

    mode: str
    new_tasks: list[str]
    note: str | None
    task: str | None


def read_arguments(args: Mapping[str, Any]) -> Arguments:
    """The arguments of a call. It raises `Mistake` if they cannot be understood."""
    mode = args.get("mode")
    if mode not in MODES:
        raise Mistake(
            f"{shorten(repr(mode), 60)} is not a mode. {_USAGE} "
            "To use another tool, call it by its own name."
        )
    if unknown := [name for name in args if name not in NAMES]:
        raise Mistake(f"There is no argument {some(unknown)}. There are: {', '.join(NAMES)}.")
    new_tasks = read_titles(args.get("new_tasks"))
    if mode == "add_tasks" and new_tasks is None:
        raise Mistake(f"new_tasks holds no titles, or something that is not one. {_USAGE}")
    if new_tasks is None or (new_tasks == ["null"] and mode != "add_tasks"):
        new_tasks = []
    task = _as_text(args.get("task"))
    return Arguments(
        mode, new_tasks, _as_text(args.get("note")), None if task in ("", "null") else task
    )


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, default=str)


def read_titles(value: Any) -> list[str] | None:
    """Models send a list as JSON or Python text, fenced or wrapped, or as one bare title."""
    for _ in range(_MOST_WRAPPINGS):
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        elif isinstance(value, dict) and [type(item) for item in value.values()] == [list]:
            (value,) = value.values()
        elif isinstance(value, str):
            value = _parsed(value)
    titles = [value] if type(value) in (str, int, float) else value
    if not isinstance(titles, list | tuple) or not titles:
        return None
    if not all(type(title) in (str, int, float) and str(title).strip() for title in titles):
        return None
    return [str(title).encode(errors="backslashreplace").decode() for title in titles]


def _parsed(text: str) -> Any:
    source = re.sub(r"^```\w*|```$", "", text.strip()).strip()
    for parse in (json.loads, ast.literal_eval) if source[:1] in ("[", "{") else ():
        # Text that only looks like a list, such as "[urgent] Call the bank", is a title.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(source)
    return text
