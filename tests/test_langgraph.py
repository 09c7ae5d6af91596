"""One test for each name in `_langgraph`. A failure here says what a new LangGraph has changed."""

import ast
import asyncio
import operator
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    before_model,
)
from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda, ensure_config
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import EphemeralValue, Topic
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.shallow import ShallowPostgresSaver
from langgraph.errors import GraphInterrupt, GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel.remote import RemoteGraph
from langgraph.runtime import RunControl, get_runtime
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from langgraph_supervisor import create_handoff_tool as supervisor_handoff
from langgraph_swarm import create_handoff_tool as swarm_handoff
from typing_extensions import TypedDict

from copilot_tools import _langgraph
from copilot_tools._langgraph.builders import builder_of_caller, replace_messages_channel
from copilot_tools._langgraph.channels import (
    ROOT_KEY,
    delta_channel,
    is_overwrite,
    is_stored_write,
    lasts_one_step,
    overwrite,
    private_keys,
    state_channels,
    state_schemas,
)
from copilot_tools._langgraph.checkpoints import (
    checkpointer_of,
    graph_around,
    has_inner_checkpoint,
    is_pruned,
    is_reentry,
    keeps_no_history,
    last_input,
    list_checkpoints,
    ran_beside,
    stored_at,
    stored_run,
    stored_sends,
    stored_value,
    subgraph_runs,
    was_dropped,
)
from copilot_tools._langgraph.detached import DetachedNode
from copilot_tools._langgraph.durability import (
    DURABILITY,
    durability_of,
    wait_for_checkpoint,
    wait_until_stored,
)
from copilot_tools._langgraph.errors import ErrorForTheModel, is_bad_tool_input, is_retried
from copilot_tools._langgraph.graphs import (
    HANDOFF_DESTINATION,
    as_open_subgraph,
    bound_tools,
    declare_subgraph,
    effective_config,
    has_node,
    is_remote,
    keeps_checkpoints,
    local_graph,
    name_of_agent,
    needs_async,
    only_way_into,
    own_step_limit,
    unbound,
)
from copilot_tools._langgraph.intercepted import InterceptedGraph, update_unguarded
from copilot_tools._langgraph.interrupts import (
    INTERRUPT_KEY,
    answers_by_id,
    earlier_pause,
    forget_bare_answer,
    is_answer_by_id,
    is_answered,
    resume_answers,
    take_bare_answer,
)
from copilot_tools._langgraph.nodes import (
    FIRST_STEP,
    agent_name,
    as_numbered_subgraph,
    caller_position,
    event_namespace,
    event_position,
    graph_namespace,
    is_nested,
    is_replay,
    is_subagent,
    keep_out_of_cache,
    node_attempt,
    node_id,
    node_namespace,
    node_run,
    node_step,
    outside_the_graph,
    read_running_state,
    read_state,
    root_checkpoint,
    run_control,
    run_loop,
    running_callback,
    running_node,
    running_tool_call,
    step_memory,
    stored_node,
    without_call_numbers,
)
from copilot_tools._langgraph.scratch import ScratchSaver
from copilot_tools._langgraph.user_code import (
    EDGE_MODULE,
    OUR_NODE,
    can_resume_faithfully,
    chain_steps,
    resumable_graph,
    unfinished_nodes,
    user_nodes,
    with_stored_run_limits,
)
from copilot_tools._steps import StepsNode, method, run_steps
from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import NEXT, agent, answers, chain


def extend(items, writes):
    return [*items, *(item for write in writes for item in write)]


class Count(TypedDict):
    n: int


class Wide(Count):
    hidden: int


class Kinds(TypedDict):
    plain: list
    added: Annotated[list, operator.add]
    delta: Annotated[list, delta_channel(extend)]
    kept: Annotated[list, Topic(int, accumulate=True)]
    topic: Annotated[list, Topic(int)]
    once: Annotated[int, EphemeralValue]


def narrow(node=lambda _: {}, **options):
    builder = StateGraph(Wide, input_schema=Count, output_schema=Count)
    return builder.add_node("only", node).set_entry_point("only").compile(**options)


def test_builder_of_caller():
    seen = []

    class Named(AgentMiddleware):
        @property
        def name(self):
            seen.append(builder_of_caller())
            return "named"

        def before_agent(self, state, runtime):
            return None

    graph = agent([], middleware=[Named()])
    assert graph.builder in seen and builder_of_caller() is None


def test_replace_messages_channel():
    class Own(TypedDict):
        messages: Annotated[list, operator.add]

    for state, is_replaced in [(MessagesState, True), (Own, False)]:
        builder = StateGraph(state).add_node("n", lambda _: {"messages": ["b"]})
        replace_messages_channel(builder, delta_channel(lambda old, new: [*old, *new]))
        final = builder.add_edge(START, "n").compile().invoke({"messages": ["a"]})
        assert final["messages"] == ([["a"], ["b"]] if is_replaced else ["a", "b"])


def test_agent_name():
    whose = tool("whose", description="Say.")(lambda: agent_name(ensure_config()))
    final = agent([tool_call("whose"), "."], [whose], name="billing").invoke({"messages": "Go."})
    assert answers(final)[0].text == "billing" and agent_name({}) == ""


def test_name_of_agent():
    assert [name_of_agent(g) for g in (agent([], name="a"), agent([]), print)] == ["a", "", ""]


def test_needs_async():
    async def wait(n: int) -> None:
        """Wait."""

    graphs = [agent([]), chain(Count, print), agent([], [wait]), chain(Count, chain(Count, wait))]
    assert list(map(needs_async, graphs)) == [False, False, True, True]


@pytest.mark.parametrize("is_kept_out", [False, True])
def test_keep_out_of_cache(is_kept_out, run):
    runs = []

    def node(state, config):
        runs.append(state["n"])
        if is_kept_out:
            keep_out_of_cache(config)

    builder = StateGraph(Count).add_node("outer", chain(Count, node), cache_policy=CachePolicy())
    graph = builder.set_entry_point("outer").compile(cache=InMemoryCache())
    for _ in range(2):
        run(graph, {"n": 1})
    assert len(runs) == 1 + is_kept_out


def test_last_input(thread):
    seen = []
    node = lambda _, config: seen.append(run_steps(last_input(config)))  # noqa: E731
    graph = chain(Count, node, checkpointer=InMemorySaver())
    for n in (1, 2):
        graph.invoke({"n": n}, thread, durability="sync")
    assert seen == [{"n": 1}, {"n": 2}]


def test_keeps_checkpoints():
    graphs = [agent([]), agent([], checkpointer=False), print]
    assert list(map(keeps_checkpoints, graphs)) == [True, False, False]


def test_every_name_has_a_test():
    files = sorted(Path(_langgraph.__file__).parent.glob("*.py"))
    body = [node for file in files for node in ast.parse(file.read_text(encoding="utf-8")).body]
    names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [node.targets[0] for node in body if isinstance(node, ast.Assign)]
    names += [target.id for target in targets if isinstance(target, ast.Name)]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    tested = {
        name.removeprefix("test_").replace("_", "") for name in globals() if name[:5] == "test_"
    }
    untested = [n for n in names if n[0] != "_" and n.lower().replace("_", "") not in tested]
    assert sorted(untested) == ["Builder", "Channel", "Graph"]  # types, which mypy checks


@pytest.mark.parametrize("make", [swarm_handoff, supervisor_handoff])
def test_handoff_destination(make):
    assert make(agent_name="bob").metadata[HANDOFF_DESTINATION] == "bob"


def test_interrupt_key():
    assert chain(Count, interrupt).invoke({"n": 1})[INTERRUPT_KEY][0].value == {"n": 1}


def test_root_key():
    bare = StateGraph(Annotated[list, operator.add])
    assert list(state_channels(bare)) == [ROOT_KEY]


def test_delta_channel(thread):
    saver = InMemorySaver()
    graph = chain(Kinds, lambda _: {"delta": [2]}, lambda _: {"delta": [3]}, checkpointer=saver)
    graph.invoke({"delta": [1]}, thread)
    assert graph.get_state(thread).values["delta"] == [1, 2, 3]
    assert "delta" not in saver.get(thread)["channel_values"]


@pytest.mark.parametrize("checkpointer", [None, False])
def test_stored_node(thread, checkpointer):
    seen = []
    inner = chain(Count, lambda _: seen.append(stored_node()), checkpointer=checkpointer)

    def outer(state, config):
        seen.append(node_namespace(config))
        inner.invoke(state)

    chain(Count, outer, checkpointer=InMemorySaver()).invoke({"n": 1}, thread)
    assert seen[1].startswith(seen[0]) and (seen[0] == seen[1]) == (checkpointer is False)


def test_node_namespace(thread):
    seen = []

    def node(_, config):
        seen.append(node_namespace(config))
        interrupt("?")

    graph = chain(Count, narrow(node), checkpointer=InMemorySaver())
    for given in ({"n": 0}, Command(resume=1)):
        graph.invoke(given, thread)
    assert [part.split(":")[0] for part in seen[0].split("|")] == ["n0", "only"]
    assert seen[0] == seen[1] and seen[0].count(":") == 2


def test_running_tool_call():
    @tool
    def who() -> str:
        """Say which call this is."""
        return running_tool_call()

    (answer,) = answers(agent([tool_call("who"), "Done."], [who]).invoke({"messages": "Go."}))
    assert (answer.text, running_tool_call()) == (answer.tool_call_id, None)


def test_resume_answers(thread):
    seen = []

    def ask(state):
        for _ in range(2):
            interrupt("?")
            seen.append(resume_answers())

    graph = chain(Count, ask, checkpointer=InMemorySaver())
    for given in ({"n": 0}, Command(resume="a"), Command(resume="b")):
        graph.invoke(given, thread)
    assert (seen[0], seen[-1]) == (["a"], ["a", "b"])


def test_is_answered(thread):
    seen = []

    def ask(state):
        seen.append(is_answered())
        interrupt("?")
        seen.append(is_answered())

    graph = chain(Count, ask, checkpointer=InMemorySaver())
    for given in ({"n": 0}, Command(resume="a")):
        graph.invoke(given, thread)
    assert seen == [False, True, True]


def test_step_memory(thread):
    seen = []

    def note(state):
        seen.append(dict(step_memory()))
        RunnableLambda(lambda key: step_memory().update({key: 1})).batch(["a", "b"])
        seen.append(dict(step_memory()))
        interrupt("?")

    graph = chain(Count, note, checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    graph.invoke(Command(resume="a"), thread)
    assert seen == [{}, {"a": 1, "b": 1}] * 2


def test_caller_position():
    @tool
    def where() -> str:
        """Say where this call is."""
        return repr(caller_position(ensure_config()))

    first, second = answers(
        agent([[tool_call("where")] * 2, "."], [where]).invoke({"messages": ""})
    )
    assert first.tool_call_id in first.text and first.text != second.text
    seen = set()
    builder = StateGraph(Count).add_node("work", lambda _: seen.add(where.func()))
    builder.add_conditional_edges(START, lambda _: [Send("work", {})] * 2)
    builder.compile().invoke({"n": 0})
    assert len(seen) == 2


def test_state_channels():
    assert list(state_channels(narrow())) == ["n", "hidden"]
    assert state_channels(StateGraph(Count))["n"].ValueType is int


def test_state_schemas():
    assert state_schemas(narrow()) == (Wide, ["n"], ["n"])


def test_private_keys():
    class State(Count):
        private: Annotated[int, PrivateStateAttr]
        result: Annotated[int, OmitFromInput]

    assert private_keys(State) == ["private"]


def test_lasts_one_step():
    channels = state_channels(StateGraph(Kinds))
    seen, everything = {}, {key: [1] for key in channels}
    chain(Kinds, lambda _: everything, lambda _: {}, lambda state: seen.update(state)).invoke({})
    lost = [key for key in channels if key not in seen]
    assert [key for key in channels if lasts_one_step(channels[key])] == lost != []


@pytest.mark.parametrize("key", ["plain", "added", "delta", "kept"])
def test_overwrite(key):
    channel = state_channels(StateGraph(Kinds))[key]
    graph = chain(Kinds, lambda state: {key: overwrite(channel, [1, 2], state, key)})
    assert graph.invoke({key: [1]})[key] == [1, 2]


def test_running_node(run):
    seen = []
    graph = chain(Count, lambda _, config: seen.append((running_node(), config)))
    run(graph, {"n": 0})
    ((namespace, config),) = seen
    assert namespace == node_namespace(config) != "" == running_node()


def test_is_overwrite():
    channel = delta_channel(extend)
    assert is_overwrite(overwrite(channel, [1], {}, "key"))
    assert not is_overwrite({"title": "a"})


def test_as_open_subgraph():
    closed = narrow(lambda state: {"n": state.get("hidden", 0)}, checkpointer=InMemorySaver())
    assert as_open_subgraph(closed).invoke({"n": 0, "hidden": 7}) == {"n": 7}
    assert closed.invoke({"n": 0, "hidden": 7}, {"configurable": {"thread_id": "1"}}) == {"n": 0}


def test_intercepted_graph(run):
    builder = StateGraph(Count).add_node("step", lambda state: {"n": state["n"] + 1})
    builder.set_entry_point("step").add_conditional_edges(
        "step", lambda s: ["step"] * (s["n"] < 30)
    )
    graph = InterceptedGraph.of(builder.compile(), {"recursion_limit": 40})
    assert run(graph.with_config(tags=["copied"]), {"n": 0}) == {"n": 30}
    with pytest.raises(GraphRecursionError):
        run(graph, {"n": 0}, {"recursion_limit": 10})
    with pytest.raises(GraphRecursionError):
        graph.invoke({"n": 0}, {"recursion_limit": 25})
    assert run(InterceptedGraph.of(builder.compile(), None), {"n": 0}) == {"n": 30}


def test_own_step_limit():
    assert own_step_limit(narrow().with_config(recursion_limit=7)) == 7
    assert own_step_limit(narrow()) == effective_config(narrow(), None)["recursion_limit"] > 25


def in_a_node(function, config=None, **options):
    seen = []
    chain(Count, lambda _, config: seen.append(function(config)), **options).invoke(
        {"n": 0}, config
    )
    return seen[0]


def test_node_step():
    assert in_a_node(node_step) == 1


def test_effective_config(thread):
    inherited = in_a_node(lambda _: effective_config(narrow(), None), thread)
    assert inherited["configurable"]["thread_id"] == "one"


def test_is_nested(thread):
    assert in_a_node(is_nested) and not is_nested(thread)
    assert not in_a_node(lambda _: is_nested(effective_config(narrow(), thread)))


def test_checkpointer_of(thread):
    saver = InMemorySaver()
    assert in_a_node(checkpointer_of, thread, checkpointer=saver) is saver
    assert checkpointer_of(thread, narrow(checkpointer=saver)) is saver
    assert in_a_node(checkpointer_of) is None


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver")
def test_keeps_no_history():
    assert keeps_no_history(ShallowPostgresSaver(None))
    assert not keeps_no_history(InMemorySaver())


def test_is_reentry(thread):
    graph = chain(Count, lambda _: {"n": 5}, interrupt, checkpointer=InMemorySaver())
    config = {**thread, "metadata": {"run_id": "first"}}
    graph.invoke({"n": 0}, config)
    steps = len(list(graph.get_state_history(thread)))
    assert is_reentry(config, graph.get_state(thread))
    assert not is_reentry(thread, graph.get_state(thread))
    graph.invoke({"n": 1}, config)
    assert len(list(graph.get_state_history(thread))) == steps


def test_is_stored_write(run, thread):
    seen = []

    def note(items, writes):
        seen.extend((write[0], is_stored_write(write)) for write in writes)
        return items

    class State(TypedDict):
        log: Annotated[list, delta_channel(note)]

    graph = chain(
        State, lambda _: interrupt("?") and interrupt("?") and {}, checkpointer=InMemorySaver()
    )
    run(graph, {"log": ["input"]}, thread)
    run(graph, Command(resume=1, update={"log": ["command"]}), thread)
    run(graph, Command(resume=2), thread)
    graph.update_state(thread, {"log": ["update"]})
    graph.get_state(thread)
    for name in ("input", "command", "update"):
        first, *later = (stored for write, stored in seen if write == name)
        assert not first and later and all(later), name


def test_stored_sends(thread):
    builder = StateGraph(Count).add_node("work", interrupt)
    builder.add_conditional_edges(START, lambda _: Send("work", {"n": 7}))
    builder.compile(saver := InMemorySaver()).invoke({"n": 0}, thread)
    assert stored_sends(saver.get_tuple(thread)) == [{"n": 7}]


def test_subgraph_runs(thread):
    inner = chain(Count, lambda _: {}, lambda _: {}).with_config(metadata={"mark": "ours"})
    graph = chain(Count, inner, narrow(), checkpointer=InMemorySaver())
    for n in (1, 2):
        graph.invoke({"n": n}, thread)
    runs = run_steps(subgraph_runs(stored_run(thread, graph.checkpointer), {"mark": "ours"}))
    assert sorted(run.checkpoint["channel_values"]["n"] for run in runs) == [1, 2]


@pytest.mark.parametrize("pauses", [False, True])
def test_earlier_pause(thread, pauses):
    seen = []

    def body(_, config):
        seen.append((yield from earlier_pause(config)))
        return {} if len(seen) > 1 else interrupt("?") if pauses else {"n": 1 / 0}

    graph = chain(Count, chain(Count, StepsNode(body, "n0")), checkpointer=InMemorySaver())
    with suppress(ZeroDivisionError):
        graph.invoke({"n": 0}, thread)
    graph.invoke(None, thread)
    assert seen[0] is None
    assert [asked.value for asked in seen[1][0]] == ["?"] if pauses else seen[1] is None


@pytest.mark.parametrize("calls_a_graph", [False, True])
def test_has_inner_checkpoint(thread, calls_a_graph):
    seen, inner = [], chain(Count, lambda _: {"n": interrupt("?")})

    def body(state, config):
        seen.append((yield from has_inner_checkpoint(config)))
        return inner.invoke(state) if calls_a_graph else {"n": interrupt("?")}

    graph = chain(Count, StepsNode(body, "n0"), checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    graph.invoke(Command(resume=1), thread)
    assert seen == [False, calls_a_graph]


def test_error_for_the_model(run):
    @tool
    def pay():
        """Pay."""
        raise ErrorForTheModel("Not now.")

    (answer,) = answers(run(agent([tool_call("pay"), "Sorry."], [pay]), {"messages": "Go."}))
    assert (answer.status, answer.text) == ("error", "Not now.")


def test_is_subagent():
    seen = []

    def reply(messages):
        seen.append(is_subagent(ensure_config()))
        ask = tool_call("task", description="?", subagent_type="general-purpose")
        return ask if len(seen) == 1 else "."

    create_deep_agent(ScriptedModel(script=reply)).invoke({"messages": "Go."})
    assert seen == [False, True, False]


def test_declare_subgraph(thread):
    inner = chain(Count, lambda _: {"n": 5}, interrupt)

    def body(state, config):
        return (yield method(inner, "invoke", state, config))

    graph = chain(Count, StepsNode(body, "n0"), checkpointer=InMemorySaver())
    declare_subgraph(graph, "n0", inner)
    graph = graph.with_config(tags=["copied"])
    graph.invoke({"n": 0}, thread)
    assert graph.get_state(thread, subgraphs=True).tasks[0].state.values == {"n": 5}


def test_local_graph():
    graph = narrow()
    assert local_graph(graph.with_retry()) is graph
    assert local_graph(RunnableLambda(print)) is None


def test_is_remote():
    assert is_remote(RemoteGraph("never_called", url="http://127.0.0.1:9", api_key=None))
    assert not is_remote(narrow())


def test_bound_tools():
    nested = chain(Count, agent([]))
    assert [found.name for found in bound_tools(nested)] == ["task_management_tool"]


def test_take_bare_answer(thread):
    seen = []

    def ask(_, config):
        seen.append(take_bare_answer(config))
        interrupt("?")

    graph = chain(Count, ask, checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    assert INTERRUPT_KEY in graph.invoke(Command(resume="a"), thread)
    assert seen == [None, "a"]


@pytest.mark.parametrize("key", ["its id", "f" * 32, "f" * 31, "yes"])
def test_is_answer_by_id(thread, key):
    graph = chain(Count, lambda _: {"n": interrupt("?")}, checkpointer=InMemorySaver())
    (asked,) = graph.invoke({"n": 0}, thread)[INTERRUPT_KEY]
    resume = {asked.id if key == "its id" else key: 1}
    is_taken_whole = graph.invoke(Command(resume=resume), thread)["n"] == resume
    assert is_answer_by_id(resume) != is_taken_whole


def test_node_id():
    own, namespace = in_a_node(lambda c: (node_id(c), node_namespace(c)))
    assert namespace == f"n0:{own}"


def test_read_state():
    def read(state, config):
        assert "hidden" not in state
        return {"n": read_state(config, "hidden")}

    builder = StateGraph(Wide).add_node(read, input_schema=Count).set_entry_point("read")
    assert builder.compile().invoke({"n": 0, "hidden": 7})["n"] == 7


def test_run_control():
    seen, control = [], RunControl()
    inner = chain(Count, lambda _, config: seen.append(run_control(config)))
    chain(Count, inner).invoke({"n": 0}, control=control)
    assert seen == [control]


def test_is_replay(thread):
    seen = []

    def ask(_, config):
        seen.append(is_replay(config))
        interrupt("?")

    graph = chain(Count, ask, checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    earlier = graph.get_state(thread).config
    graph.invoke(Command(resume=1), thread)
    graph.invoke(None, earlier)
    assert seen == [False, False, True]


@pytest.mark.parametrize("retry_on", [KeyError, [KeyError], lambda e: isinstance(e, KeyError)])
def test_is_retried(retry_on):
    policy = RetryPolicy(retry_on=retry_on)
    assert is_retried(policy, KeyError()) and not is_retried(policy, OSError())


def test_detached_node(thread):
    def ask_twice():
        return interrupt("first"), interrupt("second")

    def outcome(config, own_id, earlier=(), by_id=None):
        node = DetachedNode(config, f"n0:{own_id}", resumes=bool(earlier))
        node.answer(earlier, by_id or {})
        assert node.context().run(running_node) == f"n0:{own_id}"
        try:
            return node.context().run(ask_twice)
        except GraphInterrupt as pause:
            return pause.args[0][0], node.answers

    config = in_a_node(lambda config: config, thread, checkpointer=InMemorySaver())
    (one, _), (same, _), (other, _) = (outcome(config, own_id) for own_id in "aab")
    assert one.id == same.id != other.id
    asked, answers = outcome(config, "a", by_id={one.id: 1})
    assert (asked.value, answers) == ("second", [1])
    assert outcome(config, "a", answers, {asked.id: 2}) == (1, 2)


def test_stored_run(thread):
    inner, saver = chain(Count, lambda _: {"n": 5}, interrupt), InMemorySaver()
    graph = chain(Count, inner, checkpointer=saver)
    graph.invoke({"n": 0}, thread)
    (task,) = graph.get_state(stored_run(thread, saver)).tasks
    assert inner.get_state(stored_run(thread, saver, f"n0:{task.id}")).values == {"n": 5}


def test_graph_around(thread):
    seen = []

    def last(_, config):
        seen.append(graph_around(config))
        interrupt("?")

    inner = chain(Count, lambda _: {"n": 5}, last)
    chain(Count, inner, checkpointer=InMemorySaver()).invoke({"n": 0}, thread)
    assert inner.get_state(seen[0]).values == {"n": 5}


def test_has_node():
    graph = StateGraph(Count).add_node("a", print).set_entry_point("a").compile()
    assert [has_node(graph, name) for name in "ab"] == [True, False]


def test_as_numbered_subgraph(thread):
    inner, order, answered = chain(Count, lambda state: {"n": interrupt(state["n"])}), [1, 2], {}

    def call_both(state, config):
        for number in order:
            own = as_numbered_subgraph(config, number, hides_answer=number == 2)
            with suppress(GraphInterrupt):
                answered[number] = inner.invoke({"n": number}, own)["n"]
        if not answered:
            raise GraphInterrupt([])

    graph = chain(Count, call_both, checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    stored = {
        saved.config["configurable"]["checkpoint_ns"] for saved in graph.checkpointer.list(None)
    }
    assert {name.partition("|")[2] for name in stored} == {"", "1", "2"}
    order.reverse()
    graph.invoke(Command(resume=7), thread)
    assert answered == {1: 7}


def test_only_way_into():
    builder = StateGraph(Count).add_sequence([(name, print) for name in "abc"])
    builder.set_entry_point("a").add_node("d", print).add_edge("b", "d")
    assert [only_way_into(builder.compile(), n) for n in "abc"] == [START, "a", None]


def test_update_unguarded(thread):
    class Refusing(InterceptedGraph):
        def before_update(self, config, supersteps):
            raise PermissionError

    graph = Refusing.of(narrow(checkpointer=InMemorySaver()), None)
    with pytest.raises(PermissionError):
        graph.update_state(thread, {"n": 1}, START)
    update_unguarded(graph, thread, ({"n": 2}, START)).run()
    assert (graph.get_state(thread).values, graph.get_state(thread).next) == ({"n": 2}, ("only",))


def test_durability(thread):
    config = {"configurable": {**thread["configurable"], DURABILITY: "exit"}}
    graph = chain(Count, lambda _: {}, lambda _: {}, checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, config)
    assert len(list(graph.get_state_history(thread))) == 1


@pytest.mark.parametrize("given", [None, "sync", "exit"])
def test_durability_of(run, thread, given):
    seen = []
    inner = chain(Count, lambda _, config: seen.append(durability_of(config)), checkpointer=False)
    run(chain(Count, inner, checkpointer=InMemorySaver()), {"n": 0}, thread, durability=given)
    assert seen == [given or "async"]


class LateSaver(InMemorySaver):
    def put(self, *args):
        time.sleep(0.02)
        return super().put(*args)


def test_wait_until_stored(thread):
    saver, seen = LateSaver(), []

    def body(_, config):
        yield from wait_until_stored(config)
        seen.append(saver.get(thread)["id"] == root_checkpoint(config))
        return {}

    chain(Count, chain(Count, StepsNode(body, "n0")), checkpointer=saver).invoke({"n": 0}, thread)
    assert seen == [True]


def test_wait_for_checkpoint(thread):
    seen = []

    def is_ready(saved):
        seen.append(saved.metadata["step"])
        return len(seen) == 2

    wait = lambda config: run_steps(wait_for_checkpoint(config, "", is_ready))  # noqa: E731
    in_a_node(wait, thread, checkpointer=LateSaver())
    assert seen == [0, 0]


def test_first_step():
    assert in_a_node(node_step) == FIRST_STEP


def test_root_checkpoint(thread):
    seen = []
    inner = chain(Count, lambda _, config: seen.append(root_checkpoint(config)) or interrupt("?"))
    graph = chain(Count, inner, checkpointer=InMemorySaver())
    for given in ({"n": 0}, None, {"n": 0}):
        graph.invoke(given, thread)
    assert seen[0] == seen[1] != seen[2]
    assert in_a_node(root_checkpoint) != in_a_node(root_checkpoint)


def test_node_run():
    def twice(config):
        return node_run(config), RunnableLambda(lambda _, config: node_run(config)).invoke(1)

    (outer, inner), (other, _) = in_a_node(twice), in_a_node(twice)
    assert outer is inner is not other


def test_event_namespace():
    seen = []

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, *_, metadata, **__):
            seen.append(event_namespace(metadata))

    namespace = in_a_node(node_namespace, {"callbacks": [Listener()]})
    assert (seen[0], seen[-1]) == ("", namespace)


def test_graph_namespace():
    outer, inner = in_a_node(lambda config: (node_namespace(config), in_a_node(graph_namespace)))
    assert (inner, in_a_node(graph_namespace)) == (outer, "")


def test_run_loop():
    seen = []

    async def main():
        await chain(Count, lambda _, config: seen.append(run_loop(config))).ainvoke({"n": 0})
        return asyncio.get_running_loop()

    assert [asyncio.run(main())] == seen and in_a_node(run_loop) is None


def test_scratch_saver():
    ran, saver, unserialisable = [], ScratchSaver(), object()
    first = lambda _: ran.append("first") or {"n": unserialisable}  # noqa: E731
    second = lambda _: ran.append("second") or (1 / (len(ran) - 2) and {})  # noqa: E731
    graph = chain(Count, first, second)

    def twice(config):
        with suppress(ZeroDivisionError):
            graph.invoke({"n": 0}, saver.attached(as_first(config), resumes=False))
        return graph.invoke({"n": 0}, saver.attached(as_first(config), resumes=True))

    def as_first(config):
        return as_numbered_subgraph(config, 0, hides_answer=False)

    assert in_a_node(twice)["n"] is unserialisable and ran == ["first", "second", "second"]


def with_history(thread, *turns):
    graph = chain(
        Kinds, lambda state: {"delta": [1 / state["plain"]]}, checkpointer=InMemorySaver()
    )
    for turn in turns:
        with suppress(ZeroDivisionError):
            graph.invoke({"plain": turn}, thread)
    return graph


def test_list_checkpoints(thread):
    saver = with_history(thread, 1).checkpointer
    assert [saved.metadata["step"] for saved in list_checkpoints(saver, thread).run()] == [1, 0, -1]


def test_stored_at(thread):
    saver = with_history(thread, 2).checkpointer
    assert chain(Kinds, print).get_state(stored_at(saver, "one", "")).values["plain"] == 2


def test_was_dropped(thread):
    graph = with_history(thread, 1, 0, *[1] * 8)
    steps = [state for state in graph.get_state_history(thread) if state.next == ("n0",)][::-1]
    ids = [state.config["configurable"]["checkpoint_id"] for state in steps[:3]]
    dropped = [run_steps(was_dropped(graph.checkpointer, "one", id_)) for id_ in ids]
    assert dropped == [False, True, False]


def test_stored_value(thread):
    saver = with_history(thread, 1, 2).checkpointer
    assert run_steps(stored_value(saver, thread, "delta", delta_channel(extend))) == [1, 0.5]


def test_is_pruned(thread):
    saver = with_history(thread, 1, 2).checkpointer
    assert not run_steps(is_pruned(saver, thread, "delta"))
    checkpoints = saver.storage["one"][""]
    for old in sorted(checkpoints)[:-1]:
        del checkpoints[old]
    assert run_steps(is_pruned(saver, thread, "delta"))


def test_answers_by_id(thread):
    seen = []
    ask = lambda _, config: seen.append(answers_by_id(config)) or {"n": interrupt("?")}  # noqa: E731
    graph = chain(Count, ask, checkpointer=InMemorySaver())
    answer = {graph.invoke({"n": 0}, thread)[INTERRUPT_KEY][0].id: 1}
    graph.invoke(Command(resume=answer), thread)
    assert seen == [{}, answer]


def test_forget_bare_answer(thread):
    seen = []

    def body(_, config):
        yield from forget_bare_answer(config)
        seen.append(take_bare_answer(config))
        raise GraphInterrupt([])

    graph = chain(Count, StepsNode(body, "n0"), checkpointer=InMemorySaver())
    for given in ({"n": 0}, Command(resume="Yes."), None):
        graph.invoke(given, thread)
    assert seen == [None, "Yes.", None]


def test_is_bad_tool_input():
    seen = []

    class Listener(BaseCallbackHandler):
        def on_tool_error(self, error, **_):
            seen.append(is_bad_tool_input(error))

    @tool
    def half(n: int) -> float:
        """Divide one by it."""
        return 1 / n

    for n in ("x", 0):
        with suppress(ValueError, ZeroDivisionError):
            half.invoke({"n": n}, {"callbacks": [Listener()]})
    assert seen == [True, False]


def test_our_node():
    builder = StateGraph(Count).add_node("ours", print, metadata={OUR_NODE: True})
    assert list(user_nodes(builder.set_entry_point("ours").compile())) == []


def test_resumable_graph():
    graph = narrow()
    assert resumable_graph(graph.with_retry()) is graph
    assert resumable_graph(narrow(checkpointer=False)) is resumable_graph(print) is None


def test_user_nodes():
    mine = before_model(lambda state, runtime: None, name="mine")
    inner = agent(["Done."], [], middleware=[TodoListMiddleware(), mine])
    assert list(user_nodes(chain(Count, inner, print))) == ["n0|mine.before_model", "n1"]
    assert list(user_nodes(create_deep_agent(ScriptedModel(script=["Done."])))) == []


def test_unfinished_nodes(thread):
    graph = chain(Count, chain(Count, lambda _: {}, interrupt), checkpointer=InMemorySaver())
    graph.invoke({"n": 0}, thread)
    state = graph.get_state(thread, subgraphs=True)
    assert list(unfinished_nodes(graph, state)) == [f"n1:{state.tasks[0].state.tasks[0].id}"]


def test_ran_beside(thread):
    def latest():
        return graph.get_state(thread).config

    def beside(*configs):
        ids = (config["configurable"]["checkpoint_id"] for config in configs)
        return run_steps(ran_beside(graph.checkpointer, "one", *ids))

    graph = with_history(thread, 1)
    start = latest()
    graph.invoke({"plain": 1}, thread)
    first = latest()
    graph.invoke({"plain": 1}, start)
    second = latest()
    on_purpose = graph.update_state(start, {"plain": 2})
    assert [beside(first, start), beside(second, first), beside(on_purpose, first)] == [0, 1, 0]


AT_ONCE = RetryPolicy(0, jitter=False, retry_on=Exception)


def test_node_attempt():
    seen = []
    node = lambda _, config: seen.append(node_attempt(config)) or (1 / (len(seen) - 1) and {})  # noqa: E731
    builder = StateGraph(Count).add_node("a", node, retry_policy=AT_ONCE)
    builder.set_entry_point("a").compile().invoke({"n": 0})
    assert seen == [1, 2]


def test_without_call_numbers():
    seen = []
    node = lambda _, config: seen.append(graph_namespace(config)) or (1 / (len(seen) - 1) and {})  # noqa: E731
    builder = StateGraph(Count).add_node("a", chain(Count, node), retry_policy=AT_ONCE)
    builder.set_entry_point("a").compile().invoke({"n": 0})
    assert seen[0] == without_call_numbers(seen[1]) != seen[1]


def test_edge_module():
    seen = []

    def edge(_):
        frames = traceback.walk_stack(None)
        seen.extend(frame.f_globals["__name__"] for frame, _ in frames)
        return []

    builder = StateGraph(Count).add_node("a", lambda _: {}).add_conditional_edges("a", edge)
    builder.set_entry_point("a").compile().invoke({"n": 0})
    assert EDGE_MODULE in seen


def test_chain_steps():
    steps = [RunnableLambda(print), RunnableLambda(dict)]
    assert chain_steps(narrow(steps[0] | steps[1]).nodes["only"].node) == steps
    assert chain_steps(steps[0]) == []


def limited(**options):
    return agent([NEXT, "Done."], middleware=[ToolCallLimitMiddleware(run_limit=5)], **options)


def test_with_stored_run_limits(thread):
    graph = with_stored_run_limits(limited(checkpointer=InMemorySaver()))
    graph.invoke({"messages": "Go."}, thread)
    assert graph.checkpointer.get(thread)["channel_values"]["run_tool_call_count"] == {"__all__": 1}


def test_can_resume_faithfully(thread):
    builder = StateGraph(Count).add_node("a", lambda state: {"n": 1 // state["n"] - 1})
    builder.set_entry_point("a").add_conditional_edges("a", lambda state: 1 / state["n"])
    graph = chain(Count, builder.compile(), checkpointer=InMemorySaver())
    found = []
    for n in (0, 1):
        with suppress(ZeroDivisionError):
            graph.invoke({"n": n}, thread)
        found.append(can_resume_faithfully(graph, graph.get_state(thread, subgraphs=True)))
    assert found == [True, False] and graph.invoke(None, thread) == {"n": 0}
    assert not can_resume_faithfully(limited(), graph.get_state(thread))


def test_unbound():
    model = ScriptedModel(script=[])
    assert unbound(model.bind(stop=["."]).with_retry()) is model


def test_running_callback():
    ids = []

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, *_, run_id, **__):
            ids.append(run_id)

    assert in_a_node(lambda _: running_callback(), {"callbacks": [Listener()]}) in ids[1:]
    assert running_callback() is None


def test_event_position():
    seen = {}

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, *_, name, metadata, tags, **__):
            seen.setdefault(name, set()).add(event_position(metadata, tags))

    @tool
    def look() -> None:
        """Look."""

    agent([[tool_call("look")] * 2, "Done."], [look]).invoke(
        {"messages": "Go."}, {"callbacks": [Listener()]}
    )
    assert seen == {"LangGraph": {None}, "model": {(1, -1), (3, -1)}, "tools": {(2, 0), (2, 1)}}


def test_read_running_state():
    seen = []
    graph = chain(MessagesState, lambda _: seen.append(read_running_state(["messages", "other"])))
    graph.invoke({"messages": []})
    assert (seen, read_running_state(["messages"])) == ([{"messages": []}], {})


def test_outside_the_graph(thread):
    def node(state, config):
        own = outside_the_graph(config)
        seen.extend([checkpointer_of(own), is_nested(own), own["configurable"]["thread_id"]])
        seen.append(RunnableLambda(lambda _: get_runtime().context).invoke(None, own))

    seen = []
    chain(MessagesState, node, checkpointer=InMemorySaver()).invoke(
        {"messages": []}, thread, context={"user": "ann"}
    )
    assert seen == [None, False, "one", {"user": "ann"}]
