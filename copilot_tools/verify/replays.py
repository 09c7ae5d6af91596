"""Replay recorded tool calls on a fresh copy of a world, and verify what they leave."""

import json
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from .._errors import SetupError
from .._state import last_words
from .._steps import call
from ..respond.outcome import Outcome, has_failed
from .call_logs import Call, answers_in, calls_in
from .compare import build_report
from .diff.differ import unverified
from .diff.paths import Ignore, Redact, Unordered
from .preflight import Preflight, refuse_ignored_changes
from .report.redaction import Redactor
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

    A call that raises becomes a warning, and the replay goes on, as the run did. The report fails
    if that call had worked in the run, or if a call names a tool that was not supplied.

    Args:
        calls: Messages as LangChain, OpenAI, Anthropic or Google write them, or
            `{"name": …, "args": …}` items.
        world: What the calls act on. See `as_world`.
        make_tools: Given the copy, returns the tools or functions that act on it.
        reference: The calls of a correct run. What they leave is the expected state. If one of
            them fails, that raises.
        expected, changes, ignore, unordered, redact, rules: As in `verify_state`.
        skip: Tools that leave the world alone and need not be supplied.

    >>> def make_tools(orders):
    ...     def refund(order): orders[order] = "refunded"
    ...     return [refund]
    >>> calls = [{"name": "refund", "args": {"order": "A17"}}]
    >>> replay(calls, world={"A17": "paid"}, make_tools=make_tools, changes={"A17": "refunded"})
    PASSED: the final state is as expected
    """
    source = as_world(world)
    spec = source._adapt(Spec.of(expected, changes, ignore, unordered, redact, rules))
    refuse_ignored_changes(spec, [spec.changes])
    log = list(calls)
    spec = with_reference(spec, reference, source, make_tools, set(skip))
    start, final, failures = _run(log, source, make_tools, set(skip), spec)
    worked = dict(answers_in(log))
    doubts = []
    notes = []
    for failure in failures:
        if worked.get(failure.call.id, failure.is_unknown):
            doubts.append(unverified(f"What a call did in the run is not known. {failure.text}"))
        else:
            notes.append(failure.text)
    return build_report(start, final, spec, last_words(log), others=doubts, notes=notes)


class _Failure(NamedTuple):
    call: Call
    text: str
    is_unknown: bool = False
    """Whether no tool of its name was supplied."""


def with_reference(
    spec: Spec, reference: Iterable[Any] | None, world: World, make_tools: MakeTools, skip: set[str]
) -> Spec:
    """The spec that expects what the `reference` calls leave."""
    if reference is None:
        return spec
    if spec.goal is not None:
        raise ValueError("Give `reference`, `expected` or `changes`, and only one of them.")
    log = list(reference)
    start, final, failures = _run(log, world, make_tools, skip, spec)
    worked = dict(answers_in(log))
    for failure in (failure for failure in failures if worked.get(failure.call.id, True)):
        redactor = Redactor(spec.redacted)
        redactor.learn(start)
        raise SetupError(f"The reference is no correct run. {redactor.scrub(failure.text)}")
    return replace(spec, expected=final)


def _run(
    log: Iterable[Any], world: World, make_tools: MakeTools, skip: set[str], spec: Spec
) -> tuple[Any, Any, list[_Failure]]:
    calls = [found for found in calls_in(log) if found.name not in skip]
    with world.copy() as copy:
        tools = {
            t.name if isinstance(t, BaseTool) else t.__name__: t for t in make_tools(copy.target)
        }
        watch = Watch.begin(copy, spec, spec.goals)
        Preflight().check(spec, spec.goals, watch.start)
        failures = []
        for number, found in enumerate(calls, 1):
            if found.name not in tools:
                text = f"Call {number} was not replayed: {found.name!r} {_UNKNOWN_TOOL}"
                failures.append(_Failure(found, text, is_unknown=True))
            elif error := _error_of(tools[found.name], found.args):
                failures.append(_Failure(found, f"Call {number}, to {found.name}, {error}"))
        start, final, *_ = watch.observe(spec, spec.goals)
        return start, final, failures


def _error_of(tool: BaseTool | Callable[..., Any], args: Any) -> str | None:
    """Make a call, and say how it failed, if it did."""
    try:
        result = _call(tool, json.loads(args or "{}") if isinstance(args, str) else args or {})
    except Exception as error:
        return f"raised {type(error).__name__}: {error}"
    if isinstance(result, Outcome):
        result = result.to_message(None)
    if isinstance(result, ToolMessage) and has_failed(result):
        return f"failed: {result.text.splitlines()[0] if result.text else 'it gave no reason'}"
    return None


def _call(tool: BaseTool | Callable[..., Any], args: dict[str, Any]) -> Any:
    args = deepcopy(args)  # a tool may keep an argument in the world and change it later
    if not isinstance(tool, BaseTool):
        return call(lambda: tool(**args)).run()
    run = tool.ainvoke if getattr(tool, "func", tool) is None else tool.invoke
    return call(run, {"type": "tool_call", "id": "replay", "name": tool.name, "args": args}).run()
