"""Every use of LangGraph that is beta, undocumented or internal.

Each name here has a test of the same name in `tests/test_compat.py`, so an upgrade of LangGraph
that breaks one says which.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, get_args, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import DEFAULT_RECURSION_LIMIT
from langchain_core.tools import BaseTool
from langgraph import channels
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
Builder: TypeAlias = StateGraph[Any, Any, Any, Any]
Channel: TypeAlias = channels.BaseChannel[Any, Any, Any]

DroppedOnResume: TypeAlias = Annotated[Any, channels.UntrackedValue]
"""A key of a `Send` that is left out when the `Send` is stored."""

HANDOFF_DESTINATION = "__handoff_destination"
"""The metadata key by which langgraph-swarm and langgraph-supervisor find handoff tools."""

INTERRUPT_KEY = "__interrupt__"
"""The key in a graph's output which shows that it paused."""

ROOT_KEY = "__root__"
"""The one key of a state that is a bare value, such as a list."""


def delta_channel(reducer: Callable[[Any, Sequence[Any]], Any]) -> Channel:
    """A channel that stores each write once. An ordinary one is copied into every checkpoint."""
    return channels.DeltaChannel(reducer, snapshot_frequency=1000)


def node_namespace(config: RunnableConfig) -> str:
    """The running node and those around it, as `name:id|name:id`. A resume keeps the ids."""
    return str(config.get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def caller_position(config: RunnableConfig) -> list[Any]:
    """What tells apart the `Send`s to one node, and the calls in one `ToolNode`."""
    return [config["metadata"].get(key) for key in ("langgraph_path", "lc_tool_call_id")]


def state_channels(graph: Any) -> dict[str, Channel]:
    """The channel of each state key of a graph or a builder, private keys included."""
    return dict(getattr(graph, "builder", graph).channels)


def state_schemas(graph: Graph) -> tuple[Any, list[str], list[str]]:
    """The class of a graph's state, the keys of its input, and the keys of its output."""
    builder = graph.builder
    given, returned = builder.schemas[builder.input_schema], builder.schemas[builder.output_schema]
    return builder.state_schema, list(given), list(returned)


def private_keys(schema: Any) -> list[str]:
    """The keys that LangChain's middleware has marked with `PrivateStateAttr`."""

    def is_private(hint: Any) -> bool:
        marked = type(hint).__name__ == "OmitFromSchema" and hint.input and hint.output
        return marked or any(map(is_private, get_args(hint)))

    hints = get_type_hints(schema, include_extras=True)
    return [key for key, hint in hints.items() if is_private(hint)]


def lasts_one_step(channel: Channel) -> bool:
    """Whether the channel is emptied after each step."""
    if isinstance(channel, channels.Topic):
        return not channel.accumulate
    return isinstance(channel, channels.EphemeralValue)


def overwrite(channel: Channel, value: Any, held: Mapping[str, Any], key: str) -> Any:
    """A write that sets `key` of the state `held` to `value`, without going through a reducer."""
    if isinstance(channel, channels.Topic) and channel.accumulate:
        return value[len(held.get(key, ())) :]
    if isinstance(channel, channels.BinaryOperatorAggregate):
        # A reducer with nothing to start from takes its first write as it is.
        return {"__overwrite__": value} if key in held or channel.is_available() else value
    return {"__overwrite__": value} if isinstance(channel, channels.DeltaChannel) else value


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


class _KeepsStepLimit(CompiledStateGraph[Any, Any, Any, Any]):
    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return super().stream(input, self._without_default_limit(config), **kwargs)

    def astream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return super().astream(input, self._without_default_limit(config), **kwargs)

    def _without_default_limit(self, config: Any) -> Any:
        own = (self.config or {}).get("recursion_limit")
        is_default = config and config.get("recursion_limit") == DEFAULT_RECURSION_LIMIT
        return {**config, "recursion_limit": own} if own and is_default else config


def with_lasting_config(graph: Graph, config: RunnableConfig | None) -> Graph:
    """`graph.with_config(config)`, except that the step limit holds in every run mode.

    `batch` and `astream_events` fill in LangChain's default of 25 steps, which would override it.
    """
    graph = graph.with_config(config)
    graph.__class__ = _KeepsStepLimit
    return graph


def declare_subgraph(graph: Graph, node: str, inner: Any) -> None:
    """Say that `node` runs `inner`, for drawings and for `get_state(subgraphs=True)`."""
    if isinstance(inner, PregelProtocol) and getattr(inner, "checkpointer", None) is not False:
        graph.nodes[node].subgraphs = [inner]


def local_graph(runnable: Any) -> Any:
    """The graph of this process behind wrappers such as `with_retry`, or `None`."""
    while isinstance(runnable, RunnableBindingBase):
        runnable = runnable.bound
    return runnable if isinstance(runnable, Pregel) else None


def is_remote(runnable: Any) -> bool:
    """Whether it is a graph that runs on a server, such as a `RemoteGraph`."""
    return isinstance(runnable, PregelProtocol) and not isinstance(runnable, Pregel)


def bound_tools(graph: Any) -> list[BaseTool]:
    """The tools in the `ToolNode`s of a graph and of its subgraphs."""
    members = [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]
    nodes = [node.bound for member in members for node in getattr(member, "nodes", {}).values()]
    return [tool for n in nodes if isinstance(n, ToolNode) for tool in n.tools_by_name.values()]
