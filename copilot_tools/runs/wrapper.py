"""Wrap a compiled graph so that it is verified, without changing what it does."""

from asyncio import CancelledError
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, get_type_hints

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command
from pydantic import BaseModel
from typing_extensions import TypedDict

from .._errors import SetupError
from .._langgraph.channels import (
    ROOT_KEY,
    lasts_one_step,
    overwrite,
    private_keys,
    state_channels,
    state_schemas,
)
from .._langgraph.checkpoints import checkpointer_of, graph_around
from .._langgraph.graphs import Graph, as_open_subgraph, bound_tools, declare_subgraph
from .._langgraph.user_code import OUR_NODE, resumable_graph
from .._state import as_dict
from .._steps import Steps, StepsNode, call, method
from ..attempts.effects.declaration import refuse_namesakes
from ..attempts.reruns import Reruns
from ..scheduler.guarded_graph import RunContext, with_world
from ..scheduler.recovery import WorkersGraph
from ..tasks import context
from ..tasks.state import START_KEY
from ..tasks.todos import MIRROR, is_mirror
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.rules.files import Rules
from ..verify.spec import Spec
from ..verify.worlds.recording import Recording, writing_as
from .node import OnFailure, VerificationNode, VerificationState, check_choice
from .starts import is_waiting
from .stored_queue import workers_in
from .turn_calls import observing, open_call_scope, with_calls_made
from .turn_sending import verify_and_send
from .turn_undo import end_broken_turn
from .verified_graph import VerifiedGraph
from .verifier import RunVerifier

_OURS = get_type_hints(VerificationState, include_extras=True)


def with_verification(
    graph: Graph,
    *,
    world: Any = None,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Redact = (),
    on_failure: OnFailure | Literal["repair", "undo"] = "record",
    max_repairs: int = 2,
    rules: Rules = (),
    effects: Collection[Any] = (),
) -> Graph:
    """Wrap a graph so that each turn is verified, with the report in `state["verification"]`.

    Args:
        graph: A compiled `StateGraph`, such as an agent.
        world: What to compare; see `as_world`. By default, the graph's state.
        expected: The whole state that the run should leave, or a function from the turn's
            starting state to that.
        changes: Instead, only what should change, or a function that gives it. With neither,
            the run should make the `changes` of its tasks, and no others.
        ignore: Path patterns that are not compared, each with its reason.
        unordered: Lists whose order does not count, as in `verify_state`.
        redact: Path patterns whose values are kept out of the report.
        rules: Limits on what the turn may change, as in `verify_state`. With a `Journal`, a
            transaction that breaks one is not committed.
        on_failure: `record` the report, `raise` it, `interrupt` for a person, or send the
            differences back to the agent to `repair`. With a `Journal` as the world, `undo` records
            the report and undoes all of the run's writes. A turn that is `waiting` for the user's
            answer is only recorded.
        max_repairs: How often they are sent back.
        effects: Each `effect` that the graph may call. The calls are held, compared as changes,
            and sent once the turn has passed. `state["verification"]["effects"]` lists them.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools.testing import ScriptedModel
    >>> agent = create_agent(ScriptedModel(script=["A17 is refunded."]))
    >>> graph = with_verification(agent, world={"A17": "paid"}, changes={"A17": "refunded"})
    >>> graph.invoke({"messages": "Refund A17."})["verification"]["passed"]
    False
    """
    check_choice(on_failure, ["record", "raise", "interrupt", "repair", "undo"])
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    verifier = RunVerifier(world, spec, effects)
    if on_failure == "undo" and not verifier.records:
        raise SetupError("on_failure='undo' needs world=Journal(engine). No other world can undo.")
    return wrap(graph, verifier, on_failure, max_repairs * (on_failure == "repair"))


def wrap(graph: Graph, verifier: RunVerifier, on_failure: str, max_repairs: int = 0) -> Graph:
    """Build the graph that records the start, runs `graph` as a subgraph, and verifies."""
    if not isinstance(graph, CompiledStateGraph):
        raise TypeError(f"Only a compiled StateGraph can be verified, not {type(graph).__name__}.")
    channels = dict(state_channels(graph))
    if isinstance(graph, WorkersGraph):  # this report takes the place of theirs
        del channels["verification"]
    if START_KEY in channels:
        raise ValueError(
            "This graph is verified already, or its state extends VerificationState. A second "
            "report would replace the first."
        )
    if "verification" in channels:
        raise ValueError(
            "The state has a `verification` key of its own, which the report would replace. Rename "
            "it, or remove it if it is meant for the report: the wrapper adds that key."
        )
    context.refuse_shallow(graph.checkpointer)
    if ROOT_KEY in channels:
        raise TypeError("with_verification needs a state with named keys, to hold its report.")
    if on_failure == "repair" and "messages" not in channels:
        raise ValueError("on_failure='repair' needs a state with `messages`, to say what is wrong.")
    state_schema, input_keys, output_keys = state_schemas(graph)
    ephemeral = [key for key, channel in channels.items() if lasts_one_step(channel)]
    verifier.defaults = _defaults(state_schema)
    verifier.bookkeeping |= _bookkeeping(state_schema)
    verifier.bookkeeping |= dict.fromkeys(ephemeral, "it lasts for one step")
    verifier.refuse_rules_outside(channels)
    if verifier.effects:
        refuse_namesakes(bound_tools(graph), verifier.effects)
    node = VerificationNode(verifier, on_failure, max_repairs)
    verify = partial(verify_and_send, node, verifier, on_failure)
    inner = as_open_subgraph(graph)
    is_observed = bool(verifier.effects) and not workers_in(graph)  # they observe their own agents

    def open_scope(recording: Recording, state: dict[str, Any]) -> Any:
        spec = verifier.spec_for(state[START_KEY]) if verifier.spec.rules else verifier.spec
        # With no checkpointer an error has ended the recording, and a pool of workers may go on.
        if state[START_KEY].get("reopened") or not checkpointer_of(ensure_config()):
            recording.reopen()
        return recording.open(spec)

    def run(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        given = {k: overwrite(channels[k], v, {}, k) for k, v in state.items() if k in channels}
        if verifier.spec.redacted:
            context.run_redactor.set((yield call(verifier.redactor, state)))
        if not state.get(START_KEY) and checkpointer_of(config):
            yield from context.refuse_pruned(graph_around(config), START_KEY)
        RunContext.of(config).is_verified = True
        context.note_watched(verifier.world)
        senders: set[str] = set()
        context.senders.set((*context.senders.get(), senders))
        start = state.get(START_KEY) or {}
        recording = verifier.recording(start)
        calls = yield from open_call_scope(verifier, start, config)
        try:
            scopes = (yield call(open_scope, recording, state)) if recording else {}
            reruns = (yield call(Reruns, recording)) if recording else None
            with (
                RunContext.of(config).noting_a_pause(config),
                writing_as(scopes),
                reruns.listening() if reruns else nullcontext(),
                calls.entered() if calls else nullcontext(),
                observing(is_observed) as seen,
            ):
                # Every key, since a change outside the output schema is still a change.
                final = yield method(inner, "invoke", given, config, output_keys=list(channels))
        except ParentCommand as handoff:  # meant for the graph around this one
            command = handoff.args[0]
            carried = dict(as_dict(command.update or {}))
            left = state | carried
            if calls:
                left[START_KEY] = with_calls_made(start, calls, left, seen, config)
            verified = yield from verify(left, config)
            if calls and "tasks" in verified:
                carried["tasks"] = [*carried.get("tasks", ()), *verified["tasks"]]
            carried["verification"] = verified["verification"]
            return replace(command, graph=Command.PARENT, update=carried)
        except (Exception, CancelledError, KeyboardInterrupt) as error:
            # With a checkpointer the run can be resumed, and is verified when it ends.
            can_go_on = isinstance(error, GraphBubbleUp) or checkpointer_of(config)
            ends_here = recording and not can_go_on
            if ends_here and (
                note := (yield call(end_broken_turn, recording, on_failure, senders))
            ):
                error.add_note(note)
            raise
        update = {key: overwrite(channels[key], v, state, key) for key, v in (final or {}).items()}
        if calls:
            update[START_KEY] = with_calls_made(start, calls, state | (final or {}), seen, config)
        return update

    def start(state: Any) -> dict[str, Any]:
        return node.start(state) | {key: state[key] for key in ephemeral if key in state}

    def finish(state: Any, config: RunnableConfig) -> Steps[dict[str, Any]]:
        with RunContext.of(config).noting_a_pause(config):
            return (yield from verify(state, config))

    def schema(name: str, keys: Iterable[str], ours: Iterable[str]) -> Any:
        typed = {k: Annotated[channels[k].ValueType, channels[k]] for k in keys if k in channels}
        return TypedDict(name, typed | {key: _OURS[key] for key in ours}, total=False)  # type: ignore[operator]

    outer = StateGraph(
        schema("State", channels, _OURS),
        graph.context_schema,
        input_schema=schema("Input", input_keys, []),
        output_schema=schema("Output", output_keys, ["verification"]),
    )
    ours = {OUR_NODE: None}
    outer.add_node(start, metadata=ours)
    outer.add_node("run", StepsNode(run, "run"), metadata=ours if resumable_graph(inner) else None)
    outer.add_node("verify", StepsNode(finish, "verify"), metadata=ours)
    outer.add_edge(START, "start").add_edge("start", "run").add_edge("run", "verify")
    if on_failure == "repair":
        outer.add_conditional_edges("verify", _after_verifying, ["run", END])
    whole = outer.compile(graph.checkpointer, store=graph.store, cache=graph.cache, name=graph.name)
    declare_subgraph(whole, "run", inner)
    return VerifiedGraph.of(whole, with_world(graph.config, verifier.world))


def _after_verifying(state: dict[str, Any]) -> str:
    """A turn keeps its start if it is to be repaired, or if it waits."""
    return "run" if state[START_KEY] and not is_waiting(state[START_KEY]) else END


def _defaults(schema: Any) -> dict[str, Any]:
    if issubclass(schema, BaseModel):
        return dict(schema.model_construct())
    if not is_dataclass(schema):
        return {}
    made = {f.name: f.default_factory() for f in fields(schema) if f.default_factory is not MISSING}
    return made | {f.name: f.default for f in fields(schema) if f.default is not MISSING}


def _bookkeeping(schema: Any) -> dict[str, str]:
    keys = dict.fromkeys(private_keys(schema), "a middleware's private state")
    if is_mirror(get_type_hints(schema, include_extras=True).get("todos")):
        keys["todos"] = MIRROR
    if {"response", "prevError"} <= get_type_hints(schema).keys():
        keys |= {"response": "what the workflow answered", "prevError": "the workflow's routing"}
    return keys
