"""Find tool calls that a model wrote as text, which therefore never ran."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .history import Turn

# How open models write a call, which reaches us as text if the server did not recognise it.
_JSON_CALL = re.compile(
    r"""["']name["']:\s*["']([\w.-]+)["'],\s*["'](?:arguments|parameters)["']:\s*"""
)
_TAGGED_CALL = re.compile(r"""(?:<function=|<invoke name=["']|\[TOOL_CALLS]\s*)([\w.-]+)""")


def unsent_calls(turns: Sequence[Turn]) -> list[str]:
    """The tools that the last reply calls in its text, unless it quotes a call that was made.

    `turns` run from the last back.
    """
    made = [(call["name"], call["args"]) for turn in turns for call in turn.calls]
    written = _calls_in(turns[0].reply.text if turns else "")
    return [name for name, args in written if (name, args) not in made]


def _calls_in(text: str) -> Iterator[tuple[str, Any]]:
    for match in _JSON_CALL.finditer(text):
        try:
            yield match[1], json.JSONDecoder().raw_decode(text, match.end())[0]
        except (ValueError, RecursionError):
            yield match[1], None
    yield from ((name, None) for name in _TAGGED_CALL.findall(text))
