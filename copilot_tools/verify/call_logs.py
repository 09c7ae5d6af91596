"""Read tool calls, and how they ended, from messages as LangChain and the providers write them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage

from ..respond.outcome import has_failed


class Call(NamedTuple):
    name: Any
    args: Any
    has_worked: bool | None = None
    """It is `None` if the log has no answer to the call."""


def calls_in(log: Iterable[Any]) -> list[Call]:
    """The calls of a log, in order. An id may be used again once it has been answered."""
    calls: list[Call] = []
    unanswered: dict[Any, int] = {}
    for item in log:
        for name, args, call_id in _calls([item]):
            unanswered[call_id] = len(calls)
            calls.append(Call(name, args))
        for call_id, has_worked in _answers([item]):
            if (index := unanswered.pop(call_id, None)) is not None:
                calls[index] = calls[index]._replace(has_worked=has_worked)
    return calls


def _calls(log: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
    for item in log:
        if isinstance(item, BaseMessage):
            yield from _calls(getattr(item, "tool_calls", ()))
        elif not isinstance(item, Mapping):
            raise TypeError(f"A log holds messages or tool calls, not {type(item).__name__}.")
        elif "function" in item:
            function = item["function"]
            yield (function.get("name"), function.get("arguments", ""), item.get("id"))
        elif "args" in item or "arguments" in item:
            yield (item.get("name"), item.get("args", item.get("arguments")), item.get("id"))
        elif "name" in item and "kwargs" in item and "lc" not in item:
            yield (item["name"], item["kwargs"], None)
        elif item.get("type") == "tool_use":
            yield (item.get("name"), item.get("input"), item.get("id"))
        elif isinstance(inner := item.get("data", item.get("kwargs")), Mapping):
            yield from _calls([{"role": "any", **inner}])  # a LangChain message, serialised
        elif "role" in item or "type" in item:
            yield from _calls(item.get("tool_calls") or _call_blocks(item))
        else:
            raise ValueError(f"This is neither a message nor a tool call: keys {sorted(item)}.")


def _call_blocks(message: Mapping[str, Any]) -> Iterator[Any]:
    """The calls in a message of Anthropic, Google or Bedrock, or in OpenAI's older format."""
    blocks = message.get("content") or message.get("parts")
    for block in [message, *(blocks if isinstance(blocks, list) else ())]:
        if isinstance(block, Mapping) and "toolUse" in block:
            yield {"type": "tool_use", **block["toolUse"]}
        elif isinstance(block, Mapping):
            call = block.get("function_call") or block.get("functionCall")
            if call or block.get("type") == "tool_use":
                yield {"args": {}, **call} if call and "arguments" not in call else call or block


def _answers(log: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """The id of each call that has an answer, and whether the call worked."""
    for item in log:
        if isinstance(item, ToolMessage):
            yield item.tool_call_id, not has_failed(item) and not reads_as_error(item.text)
        elif isinstance(item, Mapping):
            inner = item.get("data", item.get("kwargs"))
            blocks = item.get("content")
            yield from _answers(blocks if isinstance(blocks, list) else [inner])
            if call_id := item.get("tool_call_id", item.get("tool_use_id")):
                is_marked = item.get("status") == "error" or item.get("is_error")
                yield call_id, not is_marked and not reads_as_error(str(blocks))


def reads_as_error(text: str) -> bool:
    """OpenAI's format has no status, so there a harness can say only this."""
    return text.lower().startswith(("error", '{"error'))
