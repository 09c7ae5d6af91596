"""Tell the code that a user has put in a graph from the code that comes with the frameworks."""

from collections.abc import Iterator
from typing import Any, cast

from langchain_core.runnables import RunnableSequence
from langgraph._internal._runnable import RunnableSeq
from langgraph.channels import LastValue, UntrackedValue
from langgraph.graph import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel._write import ChannelWrite
from langgraph.types import StateSnapshot

from .graphs import Graph, unbound

OUR_NODE = "__copilot_tools_node"
"""In a node's metadata: the node does no work of its own, apart from running its subgraph."""

EDGE_MODULE = "langgraph.graph._branch"
"""The module whose code calls the function of a conditional edge."""

_RUN_LIMITS = ("run_tool_call_count", "run_model_call_count")
_MODEL_NODES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_MIDDLEWARE = ("langchain.", "deepagents.", "copilot_tools.")


def resumable_graph(runnable: Any) -> Graph | None:
    """The graph that this is, if it keeps its steps in the checkpointer of whatever calls it."""
    runnable = unbound(runnable)
    if isinstance(runnable, CompiledStateGraph) and not isinstance(runnable.checkpointer, bool):
        return runnable
    return None


def user_nodes(graph: Graph) -> Iterator[str]:
    """The nodes that run the user's own code, as `name|name` from the outermost.

    An agent's model node, a `ToolNode` and the frameworks' own middleware are not among them.
    """
    for name, node in graph.nodes.items():
        if inner := _subgraph(node):
            yield from (f"{name}|{path}" for path in user_nodes(inner))
        elif name != START and not _is_from_a_framework(node):
            yield name


def unfinished_nodes(graph: Graph, state: StateSnapshot) -> Iterator[str]:
    """The nodes that a resume from this state would start from their top, as `name:id`."""
    for task in state.tasks:
        if task.result is not None:
            continue
        inner = _subgraph(graph.nodes[task.name])
        if inner and isinstance(task.state, StateSnapshot) and task.state.created_at:
            yield from unfinished_nodes(inner, task.state)
        else:
            yield f"{task.name}:{task.id}"


def chain_steps(runnable: Any) -> list[Any]:
    """The steps of a chain, also one that LangGraph has taken apart to make it a node."""
    steps = runnable.steps if isinstance(runnable, RunnableSequence | RunnableSeq) else []
    return [step for step in steps if not ChannelWrite.is_writer(step)]


def with_stored_run_limits(runnable: Any) -> Any:
    """A copy of an agent that stores what LangChain's `run_limit` has counted, if it has one.

    Going on would otherwise count from zero. An agent whose checkpoints outlast one attempt is
    left as it is, or its tasks would share the count.
    """
    graph = resumable_graph(runnable)
    channels = graph.channels if graph and graph is runnable else {}
    counts: dict[str, Any] = {key: LastValue(Any, key) for key in _RUN_LIMITS if key in channels}
    return runnable.copy({"channels": channels | counts}) if counts else runnable


def can_resume_faithfully(graph: Graph, state: StateSnapshot) -> bool:
    """Whether a resume from this state would do what the run would have done.

    It would not if a conditional edge has raised, since LangGraph then takes the node as finished
    and skips the edge. Nor would it if it forgets how many tool calls a limit has counted.
    """
    if isinstance(graph.channels.get(_RUN_LIMITS[0]), UntrackedValue):
        return False
    for task in state.tasks:
        if task.error and task.result is not None and task.name in graph.builder.branches:
            return False
        inner = _subgraph(graph.nodes[task.name])
        has_begun = isinstance(task.state, StateSnapshot) and task.result is None
        if inner and has_begun and not can_resume_faithfully(inner, cast(Any, task.state)):
            return False
    return True


def _subgraph(node: Any) -> Graph | None:
    if OUR_NODE in (node.metadata or {}) and node.subgraphs:
        return resumable_graph(node.subgraphs[0])
    return resumable_graph(node.bound)


def _is_from_a_framework(node: Any) -> bool:
    if isinstance(node.bound, ToolNode) or OUR_NODE in (node.metadata or {}):
        return True
    functions = [getattr(node.bound, name, None) for name in ("func", "afunc")]
    return any(functions) and all(map(_is_framework_function, filter(None, functions)))


def _is_framework_function(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    if not hasattr(function, "__self__"):
        return module in _MODEL_NODES
    # A decorator such as `before_model` makes a local method that calls the user's function.
    return module.startswith(_MIDDLEWARE) and "<locals>" not in function.__qualname__
