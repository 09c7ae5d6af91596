"""Replay recorded tool calls on a fresh copy of a world, and verify what they leave."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeAlias

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from .._state import last_words
from .._steps import call
from .compare import build_report
from .diff.differ import Differ
from .diff.paths import Ignore, Redact, Unordered
from .report.result import Report
from .rules.files import Rules
from .spec import Spec
from .worlds import as_world
from .worlds.base import World
from .worlds.watch import Watch

MakeTools: TypeAlias = Callable[[Any], Iterable[BaseTool | Callable[..., Any]]]
_UNKNOWN_TOOL = "is not among the tools. If it is a real one, supply it or name it in `skip`."


def replay(
    calls: Iterable[Any],
    *,
    world: Any,
    make_tools: MakeTools,
    reference: Iterable[Any] | None = None,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    skip: Iterable[str] = ("task_management_tool",),
    redact: Redact = (),
    rules: Rules = (),
) -> Report:
    """Run recorded calls in order on a copy of `world`. The original is not touched.

    A call that raises, or names no tool, becomes a warning. The replay goes on, as the run did.

    Args:
        calls: Messages as LangChain, OpenAI, Anthropic or Google write them, or
            `{"name": …, "args": …}` items.
        world: What the calls act on. See `as_world`.
        make_tools: Given the copy, returns the tools or functions that act on it.
        reference: The calls of a correct run. What they leave is the expected state.
        expected, changes, ignore, unordered, redact, rules: As in `verify_state`.
        skip: Tools that leave the world alone and need not be supplied.

    >>> def make_tools(orders):
    ...     def refund(order): orders[order] = "refunded"
    ...     return [refund]
    >>> calls = [{"name": "refund", "args": {"order": "A17"}}]
    >>> replay(calls, world={"A17": "paid"}, make_tools=make_tools, changes={"A17": "refunded"})
    PASSED: the final state is as expected
    """
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    source = as_world(world)
    log = list(calls)
    spec, notes = with_reference(spec, reference, source, make_tools, set(skip))
    start, final, errors = _run(log, source, make_tools, set(skip), spec)
    return build_report(start, final, spec, last_words(log), notes=[*errors, *notes])


def with_reference(
    spec: Spec, reference: Iterable[Any] | None, world: World, make_tools: MakeTools, skip: set[str]
) -> tuple[Spec, list[str]]:
    """The spec that expects what the `reference` calls leave, and a warning for each that fails."""
    if reference is None:
        return spec, []
    if spec.goal is not None:
        raise ValueError("Give `reference`, `expected` or `changes`, and only one of them.")
    start, final, errors = _run(reference, world, make_tools, skip, spec)
    unknown = [error for error in errors if _UNKNOWN_TOOL in error]
    if unknown and Differ(spec).matches(start, final, start=start):  # any idle run would pass
        raise ValueError(f"The reference changed nothing. {unknown[0]}")
    return replace(spec, expected=final), [f"In the reference: {error}" for error in errors]


def _run(
    log: Iterable[Any], world: World, make_tools: MakeTools, skip: set[str], spec: Spec
) -> tuple[Any, Any, list[str]]:
    calls = [(name, args) for name, args in _calls(log) if name not in skip]
    with world.copy() as copy:
        tools = {
            t.name if isinstance(t, BaseTool) else t.__name__: t for t in make_tools(copy.target)
        }
        watch = Watch.begin(copy)
        errors = []
        for number, (name, args) in enumerate(calls, 1):
            if name not in tools:
                errors.append(f"Call {number} was not replayed: {name!r} {_UNKNOWN_TOOL}")
                continue
            try:
                _call(
                    tools[name], json.loads(args or "{}") if isinstance(args, str) else args or {}
                )
            except Exception as error:
                errors.append(f"Call {number}, to {name}, raised {type(error).__name__}: {error}")
        return *watch.before_and_after(spec), errors


def _call(tool: BaseTool | Callable[..., Any], args: dict[str, Any]) -> None:
    args = deepcopy(args)  # a tool may keep an argument in the world and change it later
    if isinstance(tool, BaseTool):
        run = tool.ainvoke if getattr(tool, "func", tool) is None else tool.invoke
        call(run, {"type": "tool_call", "id": "replay", "name": tool.name, "args": args}).run()
    else:
        call(lambda: tool(**args)).run()


def _calls(log: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for item in log:
        if isinstance(item, BaseMessage):
            yield from _calls(getattr(item, "tool_calls", ()))
        elif not isinstance(item, Mapping):
            raise TypeError(f"A log holds messages or tool calls, not {type(item).__name__}.")
        elif "function" in item:
            yield item["function"].get("name"), item["function"].get("arguments", "")
        elif "args" in item or "arguments" in item:
            yield item.get("name"), item.get("args", item.get("arguments"))
        elif item.get("type") == "tool_use":
            yield item.get("name"), item.get("input")
        elif isinstance(inner := item.get("data", item.get("kwargs")), Mapping):
            yield from _calls([{"role": "any", **inner}])  # a LangChain message, serialised
        elif "role" in item or "type" in item:
            yield from _calls(item.get("tool_calls") or _call_blocks(item))
        else:
            raise ValueError(f"This is neither a message nor a tool call: keys {sorted(item)}.")


def _call_blocks(message: Mapping[str, Any]) -> Iterator[Any]:
    """The calls in a message of Anthropic's or Google's own format, or OpenAI's older one."""
    blocks = message.get("content") or message.get("parts")
    for block in [message, *(blocks if isinstance(blocks, list) else ())]:
        if isinstance(block, Mapping):
            call = block.get("function_call") or block.get("functionCall")
            if call or block.get("type") == "tool_use":
                yield {"args": {}, **call} if call and "arguments" not in call else call or block
