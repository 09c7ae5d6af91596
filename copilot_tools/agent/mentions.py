"""Whether a tool call is about something that a text names, such as an order's id."""

import re
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolCall

_LONGEST_NAME = 200


def words_of(text: str) -> str:
    """The text in a form in which `in` finds only whole words, whatever their case."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])


def named_values(call: ToolCall, words: str) -> set[str]:
    """Those of the call's arguments that are among these `words_of` a text."""
    values = map(words_of, _values_in(call["args"]))
    return {value for value in values if value.strip() and value in words}


def _values_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values_in(item)
    elif type(value) in (str, int) and len(str(value)) <= _LONGEST_NAME:
        yield str(value)
