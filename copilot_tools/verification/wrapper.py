"""Wrap a compiled graph so that it is verified, without changing what it does."""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_type_hints

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, EphemeralValue, Topic
from langgraph.errors import ParentCommand
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command
from pydantic import BaseModel
from typing_extensions import TypedDict

from .._channels import is_stored_as_writes
from .._state import as_dict
from .._steps import Steps, StepsNode, call, invoke
from ..verify.paths import Ignore, PathPattern, Rules, Unordered
from ..verify.worlds import as_world
from .judge import START_KEY, Judge
from .node import OnFailure, VerificationNode, VerificationState, check_choice

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
_OURS = get_type_hints(VerificationState, include_extras=True)


def with_verification(
    graph: Graph,
    *,
    world: Any = None,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Iterable[PathPattern] = (),
    on_failure: OnFailure | Literal["repair"] = "record",
    max_repairs: int = 2,
) -> Graph:
    """`graph`, followed by a verification that writes its report to `state["verification"]`.

    Args:
        world: What to compare; see `as_world`. By default, the graph's state.
        expected: The whole state that the run should leave, or a function from the turn's
            starting state to that.
        changes: Instead, only what should change, or a function that gives it. With neither,
            the run should make the `changes` of its tasks, and no others.
        ignore: Path patterns that are not compared, each with its reason.
        unordered: Lists whose order does not count, as in `verify_state`.
        redact: Path patterns whose values are kept out of the report.
        on_failure: `record` the report, `raise` it, `interrupt` for a person, or send the
            differences back to the agent to `repair`.
        max_repairs: How often they are sent back.

    >>> graph = with_verification(agent, world=orders, changes={"A17": {"status": "refunded"}})
    ... # doctest: +SKIP
    """
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(
            f"with_verification needs a compiled StateGraph, not {type(graph).__name__}."
        )
    check_choice(on_failure, ["record", "raise", "interrupt", "repair"])
    builder = graph.builder
    channels = {key: found for key, found in builder.channels.items() if key not in _OURS}
    if START_KEY in builder.channels:
        raise ValueError("This graph is verified already. A second report would replace the first.")
    own = builder.channels.get("verification")
    if own is not None and not re.search("dict|any|mapping", repr(own.ValueType).lower()):
        raise ValueError("The state has a `verification` key of its own, where the report must go.")
    if "__root__" in channels:
        raise TypeError("with_verification needs a state with named keys, to hold its report.")
    if on_failure == "repair" and "messages" not in channels:
        raise ValueError("on_failure='repair' needs a state with `messages`, to say what is wrong.")
    passing = [key for key, channel in channels.items() if _lasts_one_step(channel)]
    judge = Judge(
        None if world is None else as_world(world),
        expected,
        changes,
        Rules(ignore, unordered),
        _defaults(builder.state_schema),
        _bookkeeping(builder.state_schema) | dict.fromkeys(passing, "it lasts for one step"),
    )
    verify = VerificationNode(judge, on_failure, redact, max_repairs * (on_failure == "repair"))
    inner = _taking_every_key(graph, channels)

    def run(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        given = {
            key: _exactly(channels[key], state[key], {}, key) for key in state.keys() & channels
        }
        try:
            # Every key, since a change outside the output schema is still a change.
            final = yield invoke(inner, given, config, output_keys=list(channels))
        except ParentCommand as handoff:  # meant for the graph around this one
            command = handoff.args[0]
            carried = dict(as_dict(command.update or {}))
            report = (yield call(verify, state | carried))["verification"]
            return replace(command, graph=Command.PARENT, update=carried | {"verification": report})
        return {key: _exactly(channels[key], v, state, key) for key, v in (final or {}).items()}

    def start(state: Any) -> dict[str, Any]:
        return verify.start(state) | {key: state[key] for key in passing if key in state}

    def schema(name: str, keys: Iterable[str], ours: Iterable[str]) -> Any:
        typed = {key: _annotation(channels[key]) for key in keys if key in channels}
        return TypedDict(name, typed | {key: _OURS[key] for key in ours}, total=False)  # type: ignore[operator]

    outer = StateGraph(
        schema("State", channels, _OURS),
        builder.context_schema,
        input_schema=schema("Input", builder.schemas[builder.input_schema], []),
        output_schema=schema("Output", builder.schemas[builder.output_schema], ["verification"]),
    )
    outer.add_node(start).add_node("verify", verify)
    outer.add_node("run", StepsNode(run, "run", [inner]))
    outer.add_edge(START, "start").add_edge("start", "run").add_edge("run", "verify")
    if on_failure == "repair":
        outer.add_conditional_edges(
            "verify", lambda s: "run" if s[START_KEY] else END, ["run", END]
        )
    compiled = outer.compile(
        graph.checkpointer, store=graph.store, cache=graph.cache, name=graph.name
    )
    return compiled.with_config(graph.config)


def _annotation(channel: BaseChannel[Any, Any, Any]) -> Any:
    return Annotated[channel.ValueType, channel]


def _exactly(
    channel: BaseChannel[Any, Any, Any], value: Any, held: Mapping[str, Any], key: str
) -> Any:
    """A write that sets `value`, where a plain one would go through the reducer once more."""
    if isinstance(channel, Topic) and channel.accumulate:
        return value[len(held.get(key, ())) :]
    if isinstance(channel, BinaryOperatorAggregate):
        # A reducer with nothing to start from takes its first write as it is.
        return {"__overwrite__": value} if key in held or channel.is_available() else value
    return {"__overwrite__": value} if is_stored_as_writes(channel) else value


def _lasts_one_step(channel: BaseChannel[Any, Any, Any]) -> bool:
    return (
        not channel.accumulate
        if isinstance(channel, Topic)
        else isinstance(channel, EphemeralValue)
    )


def _taking_every_key(graph: Graph, channels: Mapping[str, Any]) -> Graph:
    """The graph with an input schema that hides nothing, so private state is carried over."""
    builder = copy.copy(graph.builder)
    builder.input_schema = type("Everything", (), {})
    builder.schemas = {**builder.schemas, builder.input_schema: dict(channels)}
    # Compiling adds the default error handler again.
    builder.nodes = {n: spec for n, spec in builder.nodes.items() if not n.startswith("__default")}
    nodes = {**graph.nodes, START: builder.compile().nodes[START]}
    return graph.copy(
        {"nodes": nodes, "checkpointer": None if graph.checkpointer is not False else False}
    )


def _defaults(schema: Any) -> dict[str, Any]:
    if issubclass(schema, BaseModel):
        return dict(schema.model_construct())
    if not is_dataclass(schema):
        return {}
    made = {f.name: f.default_factory() for f in fields(schema) if f.default_factory is not MISSING}
    return made | {f.name: f.default for f in fields(schema) if f.default is not MISSING}


def _bookkeeping(schema: Any) -> dict[str, str]:
    def is_private(hint: Any) -> bool:
        marked = type(hint).__name__ == "OmitFromSchema" and hint.input and hint.output
        return marked or any(map(is_private, get_args(hint)))

    hints = get_type_hints(schema, include_extras=True)
    keys = {key: "a middleware's private state" for key, hint in hints.items() if is_private(hint)}
    if {"response", "prevError"} <= hints.keys():
        keys |= {"response": "the workflow's own account", "prevError": "the workflow's routing"}
    return keys
