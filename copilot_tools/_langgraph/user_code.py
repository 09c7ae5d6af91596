"""Tell the code that a user has put in a graph from the code that comes with the frameworks."""

from collections.abc import Iterator
from typing import Any

from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import StateSnapshot

from .graphs import Graph

OUR_NODE = "__copilot_tools_node"
"""In a node's metadata: the node does no work of its own, apart from running its subgraph."""

_MODEL_NODES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_MIDDLEWARE = ("langchain.", "deepagents.", "copilot_tools.")


def resumable_graph(runnable: Any) -> Graph | None:
    """The graph that this is, if it keeps its steps in the checkpointer of whatever calls it."""
    while isinstance(runnable, RunnableBindingBase):
        runnable = runnable.bound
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
