"""A worker's structured result, as JSON data that any checkpointer can store.

NaN, and whole numbers over 64 bits, become text. The keys `messages`, `tasks` and `current_task`
belong to the graph, and are left out.
"""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from .._state import as_dict
from ..respond.outcome import Outcome
from ..tasks.records import MAX_DATA_DEPTH, depth_of
from ..verify.report.result import Report

QUEUE_KEYS = {"messages", "tasks", "current_task"}
_NOT_OUTPUT = {*QUEUE_KEYS, "verification", "structured_response", "todos", "jump_to"}


def output_of(value: Any) -> Any:
    """The data in what a worker returned, or `None` if it has only text or cannot be stored."""
    if isinstance(value, Outcome):
        value = value.data
    elif isinstance(value, str | Report):
        value = None
    elif isinstance(value, Mapping | BaseModel) or is_dataclass(type(value)):
        state = as_dict(value)
        left_out = _NOT_OUTPUT if "messages" in state else QUEUE_KEYS
        own = {key: item for key, item in state.items() if key not in left_out}
        structured = state.get("structured_response")
        value = (own or None) if structured is None else structured
    if value is None:
        return None
    try:
        text = to_json(value, fallback=_plain, inf_nan_mode="strings", bytes_mode="base64")
        data = json.loads(text, parse_int=_whole_number)
    except (ValueError, RecursionError):  # such as a cycle, or text that is not valid Unicode
        return None
    return data if len(text) <= MAX_DATA_DEPTH or depth_of(data) <= MAX_DATA_DEPTH else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(type(value), "tolist") else str(value)


def _whole_number(text: str) -> int | str:
    """A checkpoint holds no more than 64 bits."""
    return int(text) if len(text) <= 20 and -(2**63) <= int(text) < 2**64 else text
