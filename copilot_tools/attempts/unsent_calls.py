"""Find tool calls that a model wrote as text, which therefore never ran."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from .history import Turn

# How open models write a call, which reaches us as text if the server did not recognise it.
_ARGUMENTS = r"""["'](?:arguments|parameters|args)["']:\s*"""
_NAME = r"""["']name["']:\s*["']([\w.-]+)["']"""
_JSON_CALL = re.compile(rf"{_NAME},\s*{_ARGUMENTS}")
_REVERSED_CALL = re.compile(rf"{_ARGUMENTS}(\{{[^{{}}]*\}}),\s*{_NAME}")
_TAGGED_CALL = re.compile(
    r"""(?:<function=|<invoke name=["']|\[TOOL_CALLS]\s*|^Action: (?=.+\nAction Input))([\w.-]+)""",
    re.MULTILINE,
)
_PYTHON_CALL = re.compile(r"^\[?(\w+)\(.*\)]?$", re.MULTILINE)


def unsent_calls(turns: Sequence[Turn], tools: Collection[str] = ()) -> list[str]:
    """The tools that the last reply calls in its text, unless it quotes a call that was made.

    `turns` run from the last back. A line of Python counts only if it calls one of `tools`.
    """
    made = [(call["name"], call["args"]) for turn in turns for call in turn.calls]
    text = turns[0].reply.text if turns else ""
    unused = set(tools) - {name for name, _ in made}
    in_python = [name for name in _PYTHON_CALL.findall(text) if name in unused]
    return [name for name, args in _calls_in(text) if (name, args) not in made] + in_python


def _calls_in(text: str) -> Iterator[tuple[str, Any]]:
    yield from ((call[1], _json_at(text, call.end())) for call in _JSON_CALL.finditer(text))
    yield from ((call[2], _json_at(text, call.start(1))) for call in _REVERSED_CALL.finditer(text))
    yield from ((name, None) for name in _TAGGED_CALL.findall(text))


def _json_at(text: str, start: int) -> Any:
    try:
        return json.JSONDecoder().raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None
