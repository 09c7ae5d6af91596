"""Replay recorded tool calls on a fresh copy of a world, and verify what they leave."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from .._effects import replayed_calls
from .._errors import SetupError
from .._state import last_words
from .._steps import call
from ..respond.outcome import Outcome, has_failed
from .call_logs import Call, calls_in, reads_as_error
from .calls import aligned, with_calls
from .compare import build_report
from .diff.differ import Differ, unverified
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
    if a call does not end as the log says that it did, or names a tool that was not supplied.
    The calls of an `effect` are compared as changes, and are never sent.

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
    run = _run(log, source, make_tools, set(skip), spec)
    doubts = [unverified(f"The replay is not the run. {text}") for text in run.departures]
    notes = [*run.failures, *run.expected_failures]
    start, final = with_calls(run.start, run.final, spec.goals, run.effects)
    spec = aligned(spec, start)
    return build_report(start, final, spec, last_words(log), others=doubts, notes=notes)


@dataclass
class _Replayed:
    """What a log's calls did to a copy of the world, with a sentence for each that went amiss."""

    start: Any = None
    final: Any = None
    effects: list[tuple[str, Any]] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    """The calls that could not be made, or that did not end as the log says."""
    failures: list[str] = field(default_factory=list)
    """Those that failed, where the log does not say how they had ended."""
    expected_failures: list[str] = field(default_factory=list)
    now_working: list[int] = field(default_factory=list)
    """The numbers of the calls that worked, where the log says that they had failed."""

    @property
    def outcome(self) -> Any:
        """The final state, with the calls of effects beside it."""
        return with_calls(self.start, self.final, [], self.effects)[1]


def with_reference(
    spec: Spec, reference: Iterable[Any] | None, world: World, make_tools: MakeTools, skip: set[str]
) -> Spec:
    """The spec that expects what the `reference` calls leave."""
    if reference is None:
        return spec
    if spec.goal is not None:
        raise ValueError("Give `reference`, `expected` or `changes`, and only one of them.")
    run = _run(list(reference), world, make_tools, skip, spec)
    if problems := [*run.departures, *run.failures]:
        redactor = Redactor(spec.redacted)
        redactor.learn(run.start)
        raise SetupError(f"The reference is no correct run. {redactor.scrub(problems[0])}")
    return replace(spec, expected=run.outcome)


def _run(
    log: list[Any], world: World, make_tools: MakeTools, skip: set[str], spec: Spec
) -> _Replayed:
    calls = {n: found for n, found in enumerate(calls_in(log), 1) if found.name not in skip}
    run = _make_calls(calls, world, make_tools, spec)
    if run.now_working:  # that matters only if they have changed something
        rest = {n: found for n, found in calls.items() if n not in run.now_working}
        if not Differ(spec).matches(
            _make_calls(rest, world, make_tools, spec).outcome, run.outcome
        ):
            run.departures += [
                f"Call {n}, to {calls[n].name}, had failed, and now it worked."
                for n in run.now_working
            ]
    return run


def _make_calls(
    calls: Mapping[int, Call], world: World, make_tools: MakeTools, spec: Spec
) -> _Replayed:
    run = _Replayed()
    with world.copy() as copy:
        tools = {
            t.name if isinstance(t, BaseTool) else t.__name__: t for t in make_tools(copy.target)
        }
        watch = Watch.begin(copy, spec, spec.goals)
        Preflight(reads_all=False).check(spec, spec.goals, watch.start)
        for number, (name, args, has_worked) in calls.items():
            if name not in tools:
                found = run.expected_failures if has_worked is False else run.departures
                found.append(f"Call {number} was not replayed: {name!r} {_UNKNOWN_TOOL}")
                continue
            held: list[tuple[str, Any]] = []
            context = copy_context()
            context.run(replayed_calls.set, held)
            answer, error = context.run(_answer_to, tools[name], args)
            if not error:  # as in a run, a tool that fails takes its calls back
                run.effects += held
            if error:
                by_log = {True: run.departures, None: run.failures, False: run.expected_failures}
                by_log[has_worked].append(f"Call {number}, to {name}, {error}")
            elif has_worked is False and not reads_as_error(answer):
                run.now_working.append(number)
        run.start, run.final, *_ = watch.observe(spec, spec.goals)
    return run


def _answer_to(tool: BaseTool | Callable[..., Any], args: Any) -> tuple[str, str | None]:
    """Make a call. It gives the text of the answer, and how the call failed if it did."""
    try:
        result = _call(tool, json.loads(args or "{}") if isinstance(args, str) else args or {})
    except Exception as error:
        return "", f"raised {type(error).__name__}: {error}"
    if isinstance(result, Outcome):
        result = result.to_message(None)
    if not isinstance(result, ToolMessage):
        return result if isinstance(result, str) else "", None
    reason = result.text.partition("\n")[0]
    return result.text, f"failed: {reason}" if has_failed(result) else None


def _call(tool: BaseTool | Callable[..., Any], args: dict[str, Any]) -> Any:
    args = deepcopy(args)  # a tool may keep an argument in the world and change it later
    if not isinstance(tool, BaseTool):
        return call(lambda: tool(**args)).run()
    run = tool.ainvoke if getattr(tool, "func", tool) is None else tool.invoke
    return call(run, {"type": "tool_call", "id": "replay", "name": tool.name, "args": args}).run()
