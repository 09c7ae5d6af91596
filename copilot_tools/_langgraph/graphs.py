"""Look inside a compiled graph."""

import copy
from typing import Any, TypeAlias, cast

from langchain_core.runnables import RunnableConfig, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langgraph._internal import _config
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol

from .nodes import agent_name

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]


Builder: TypeAlias = StateGraph[Any, Any, Any, Any]


HANDOFF_DESTINATION = "__handoff_destination"
"""The metadata key by which langgraph-swarm and langgraph-supervisor find handoff tools."""


def as_open_subgraph(graph: Graph) -> Graph:
    """A copy of `graph` that uses its parent's checkpointer and takes every key as input."""
    builder = copy.copy(graph.builder)
    builder.input_schema = type("Everything", (), {})
    builder.schemas = {**builder.schemas, builder.input_schema: dict(builder.channels)}
    # Compiling adds the default error handler again.
    builder.nodes = {n: spec for n, spec in builder.nodes.items() if not n.startswith("__default")}
    nodes = {**graph.nodes, START: builder.compile().nodes[START]}
    checkpointer = False if graph.checkpointer is False else None
    return graph.copy({"nodes": nodes, "checkpointer": checkpointer})


def own_step_limit(graph: Any) -> int:
    """The step limit that `graph.invoke` has when nothing around it sets one."""
    own = (getattr(graph, "config", None) or {}).get("recursion_limit")
    return cast(int, own or _config.DEFAULT_RECURSION_LIMIT)


def effective_config(graph: Graph, config: Any) -> RunnableConfig:
    """The config that a call of `graph` will have, with what it inherits from a node around it."""
    return _config.ensure_config(graph.config, config)


def has_node(graph: Graph, name: str) -> bool:
    """Whether the compiled graph has a node of this name."""
    return name in graph.nodes


def only_way_into(graph: Graph, node: str) -> str | None:
    """A node, or START, after which `node` runs and nothing else does."""
    builder = graph.builder
    for source in sorted(start for start, end in builder.edges if end == node):
        ends = {end for start, end in builder.edges if start == source}
        if ends == {node} and not builder.branches.get(source):
            return source
    return None


def keeps_checkpoints(inner: Any) -> bool:
    """Whether this is a graph whose state can be read when it runs inside another."""
    return isinstance(inner, PregelProtocol) and getattr(inner, "checkpointer", None) is not False


def declare_subgraph(graph: Graph, node: str, *inner: Any) -> None:
    """Say that `node` runs one of these, for drawings and for `get_state(subgraphs=True)`."""
    if graphs := list(filter(keeps_checkpoints, inner)):
        graph.nodes[node].subgraphs = graphs


def unbound(runnable: Any) -> Any:
    """What is inside `bind`, `with_config` and `with_retry`."""
    while isinstance(runnable, RunnableBindingBase):
        runnable = runnable.bound
    return runnable


def _unwrapped(runnable: Any) -> Any:
    runnable = unbound(runnable)
    if isinstance(runnable, RunnableWithFallbacks):
        return _unwrapped(runnable.runnable)
    return _unwrapped(runnable.last) if isinstance(runnable, RunnableSequence) else runnable


def local_graph(runnable: Any) -> Any:
    """The graph of this process behind wrappers such as `with_retry`, or `None`."""
    runnable = _unwrapped(runnable)
    return runnable if isinstance(runnable, Pregel) else None


def is_remote(runnable: Any) -> bool:
    """Whether it is a graph that runs on a server, such as a `RemoteGraph`."""
    runnable = _unwrapped(runnable)
    return isinstance(runnable, PregelProtocol) and not isinstance(runnable, Pregel)


def bound_tools(graph: Any) -> list[BaseTool]:
    """The tools in the `ToolNode`s of a graph and of its subgraphs."""
    members = [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]
    nodes = [node.bound for member in members for node in getattr(member, "nodes", {}).values()]
    return [tool for n in nodes if isinstance(n, ToolNode) for tool in n.tools_by_name.values()]


def needs_async(graph: Any) -> bool:
    """Whether the graph, or one inside it, has a tool or a node with no sync form."""
    for node in getattr(graph, "nodes", {}).values():
        parts = node.bound.tools_by_name.values() if isinstance(node.bound, ToolNode) else ()
        if any(getattr(part, "func", part) is None for part in (node.bound, *parts)):
            return True
        if any(map(needs_async, node.subgraphs)):
            return True
    return False


def name_of_agent(graph: Any) -> str:
    """The `name` that `create_agent` gave this graph, which is empty if it has none."""
    return agent_name(getattr(graph, "config", None) or RunnableConfig())
