"""Every use of LangGraph that is beta, undocumented or internal.

Each name here has a test of the same name in `tests/test_compat.py`, so an upgrade of LangGraph
that breaks one says which.
"""

import asyncio
import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import aclosing
from contextvars import Context, copy_context
from typing import Any, TypeAlias, cast, get_args, get_type_hints

from langchain_core.runnables import RunnableConfig, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import DEFAULT_RECURSION_LIMIT, var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph import channels
from langgraph._internal import _config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolInvocationError
from langgraph.pregel import Pregel, _algo, _retry
from langgraph.pregel.protocol import PregelProtocol
from langgraph.types import RetryPolicy, StateSnapshot, StateUpdate

from ._steps import Background, Step, Steps, arun_steps, method, run_steps

Graph: TypeAlias = CompiledStateGraph[Any, Any, Any, Any]
Builder: TypeAlias = StateGraph[Any, Any, Any, Any]
Channel: TypeAlias = channels.BaseChannel[Any, Any, Any]

HANDOFF_DESTINATION = "__handoff_destination"
"""The metadata key by which langgraph-swarm and langgraph-supervisor find handoff tools."""

INTERRUPT_KEY = "__interrupt__"
"""The key in a graph's output which shows that it paused."""

ROOT_KEY = "__root__"
"""The one key of a state that is a bare value, such as a list."""

_NO_TASK = "00000000-0000-0000-0000-000000000000"
_FILLED_IN = {"tags", "metadata", "callbacks", "configurable"}


class ErrorForTheModel(ToolInvocationError):
    """An error that `ToolNode` gives to the model as a message. Any other kind ends the run."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = message


def delta_channel(reducer: Callable[[Any, Sequence[Any]], Any]) -> Channel:
    """A channel that stores each write once. An ordinary one is copied into every checkpoint."""
    return channels.DeltaChannel(reducer, snapshot_frequency=1000)


def node_namespace(config: RunnableConfig) -> str:
    """The running node and those around it, as `name:id|name:id`. A resume keeps the ids."""
    return str(config.get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def running_node() -> str:
    """The `node_namespace` of the code that calls this. It is quick, and empty outside a graph."""
    return node_namespace(var_child_runnable_config.get() or {})


def running_tool_call() -> str | None:
    """The id of the tool call that the code which calls this is in."""
    metadata = (var_child_runnable_config.get() or {}).get("metadata", {})
    return cast(str | None, metadata.get("lc_tool_call_id"))


def _scratchpad() -> Any:
    return (
        (var_child_runnable_config.get() or {}).get("configurable", {}).get("__pregel_scratchpad")
    )


def resume_answers() -> list[Any]:
    """In a node: the answers to its interrupts so far. The next one's position is their number."""
    return list(_scratchpad().resume)


def is_answered() -> bool:
    """In a node: whether it has been given an answer to an interrupt, read yet or not."""
    scratchpad = _scratchpad()
    return bool(scratchpad and (scratchpad.resume or scratchpad.get_null_resume(False) is not None))


def take_bare_answer(config: RunnableConfig) -> Any:
    """In a node: the value of a `Command(resume=…)` that names no interrupt, or `None`."""
    return config["configurable"]["__pregel_scratchpad"].get_null_resume(True)


def is_answer_by_id(resume: Any) -> bool:
    """Whether LangGraph reads this value of `resume` as answers by the ids of their interrupts."""
    return isinstance(resume, dict) and all(re.fullmatch("[0-9a-f]{32}", str(k)) for k in resume)


def node_id(config: RunnableConfig) -> str:
    """In a node: the id of this run of it, which a resume keeps."""
    return cast(str, config["configurable"]["__pregel_task_id"])


def read_state(config: RunnableConfig, key: str) -> Any:
    """In a node: a value of the graph's state that is not in the node's input."""
    return config["configurable"]["__pregel_read"](key)


def run_control(config: RunnableConfig) -> Any:
    """In a node: the `RunControl` through which the run may be asked to drain."""
    return config["configurable"]["__pregel_runtime"].control


def stores_each_step(config: RunnableConfig) -> bool:
    """In a node: whether the next step waits until this one has been stored."""
    is_sync = config["configurable"].get("__pregel_durability") == "sync"
    return is_sync and checkpointer_of(config) is not None


def is_replay(config: RunnableConfig) -> bool:
    """In a node: whether the run has gone back to a checkpoint, to take another way from there."""
    return config["configurable"].get("__pregel_replay_state") is not None


def is_retried(policy: RetryPolicy, error: Exception) -> bool:
    """Whether the policy's `retry_on` covers the error."""
    return _retry._should_retry_on(policy, error)


class DetachedNode:
    """Work that a node starts, and that outlasts the node's step.

    To the code inside, it is one more run of that node. It has a namespace of its own, in which
    subgraphs keep their checkpoints and from which interrupts take their ids.
    """

    def __init__(self, config: RunnableConfig, own_id: str, *, resumes: bool) -> None:
        known = config["configurable"]
        namespace = f"{known['checkpoint_ns'].rpartition(':')[0]}:{own_id}"
        self.config = _as_node(config, namespace, own_id, resumes)
        self._known, self._writes = self.config["configurable"], list[tuple[str, Any]]()
        self._known |= {"__pregel_send": self._writes.extend, "__pregel_call": self._call}
        self._resumes = resumes
        self.answer((), None, None)

    def answer(self, earlier: Sequence[Any], bare: Any, config: RunnableConfig | None) -> None:
        """Give it its earlier answers, a bare answer, and those by id in the node's `config`."""
        known = self._known
        by_id = config["configurable"].get("__pregel_resume_map") if config else None
        known["__pregel_resume_map"] = by_id
        own_id, steps = known["__pregel_task_id"], known["__pregel_scratchpad"]
        stored = [(own_id, "__resume__", list(earlier))]
        stored += [] if bare is None else [(_NO_TASK, "__resume__", bare)]
        known["__pregel_scratchpad"] = _algo._scratchpad(
            None, stored, own_id, known["checkpoint_ns"], by_id, steps.step, steps.stop
        )

    @property
    def answers(self) -> list[Any]:
        """The answers to its own interrupts so far, to be given again when it resumes."""
        given = (value for key, value in reversed(self._writes) if key == "__resume__")
        return list(next(given, ()))

    def context(self) -> Context:
        """A context in which LangChain and LangGraph find this config."""
        context = copy_context()
        context.run(var_child_runnable_config.set, self.config)
        return context

    def forward_writes(self, config: RunnableConfig) -> None:
        """Hand what it wrote to the state directly, as by `push_message`, to the running node."""
        config["configurable"]["__pregel_send"]([w for w in self._writes if w[0] != "__resume__"])

    def _call(self, function: Any, arguments: Any, **options: Any) -> Any:
        """Run a function with `@task` as a subgraph, since the step that would run it has ended."""
        number = self._known["__pregel_scratchpad"].call_counter()
        namespace = f"{self._known['checkpoint_ns']}|call:{number}"
        config = _as_node(self.config, namespace, str(number), self._resumes)
        parent = self._known["__pregel_scratchpad"]
        config["configurable"]["__pregel_scratchpad"] = _algo._scratchpad(
            parent, [], str(number), namespace, None, parent.step, parent.stop
        )

        def start(config: RunnableConfig) -> Any:
            return config["configurable"]["__pregel_call"](function, arguments, **options)

        def call(_: bool, config: RunnableConfig) -> Any:
            return start(config).result()

        async def acall(_: bool, config: RunnableConfig) -> Any:
            return await start(config)

        def in_thread() -> Steps[Any]:
            return (yield method(entrypoint()(call), "invoke", True, config))

        if asyncio._get_running_loop():
            return asyncio.ensure_future(entrypoint()(acall).ainvoke(True, config))
        (background := Background(in_thread())).start().run()
        return background.future


def _as_node(config: RunnableConfig, namespace: str, own_id: str, resumes: bool) -> RunnableConfig:
    runtime = config["configurable"]["__pregel_runtime"]
    own = {
        "checkpoint_ns": namespace,
        "__pregel_task_id": own_id,
        "__pregel_resuming": resumes,
        "__pregel_replay_state": None,
        "__pregel_runtime": runtime.patch_execution_info(checkpoint_ns=namespace, task_id=own_id),
    }
    metadata = {**config["metadata"], "langgraph_checkpoint_ns": namespace}
    return {**config, "metadata": metadata, "configurable": config["configurable"] | own}


def stored_run(config: RunnableConfig, checkpointer: Any, node: str = "") -> RunnableConfig:
    """A config that reads the latest checkpoint of a graph, or of its subgraph at `name:id`."""
    known = config["configurable"]
    namespace = "|".join(filter(None, [known.get("checkpoint_ns"), node]))
    own = {"checkpoint_ns": namespace, "__pregel_checkpointer": checkpointer}
    return {"configurable": {"thread_id": known["thread_id"], **own}}


def graph_around(config: RunnableConfig) -> RunnableConfig:
    """In a node: the `stored_run` of the node's own graph."""
    known = config["configurable"]
    own = {
        "thread_id": known["thread_id"],
        "checkpoint_ns": known["checkpoint_ns"].rpartition("|")[0],
    }
    return stored_run({"configurable": own}, checkpointer_of(config))


def step_memory() -> dict[str, Any]:
    """A dict that the threads of the running node share. It is new each time that the node runs."""
    scratchpad = _scratchpad()
    # A function that LangGraph makes for each run of a node, and the only part that has a `vars`.
    memory = vars(scratchpad.get_null_resume).setdefault(__name__, {}) if scratchpad else {}
    return cast(dict[str, Any], memory)


def as_numbered_subgraph(
    config: RunnableConfig, number: int, *, hides_answer: bool
) -> RunnableConfig:
    """In a node: the config for a graph whose run is stored under `number`, and not by its order.

    If it `hides_answer`, the graph does not get a resume value that was given without an id.
    """
    known = config["configurable"]
    changes: dict[str, Any] = {"subgraph_counter": lambda: number}
    if hides_answer:
        changes["get_null_resume"] = lambda consume=False: None
    scratchpad = dataclasses.replace(known["__pregel_scratchpad"], **changes)
    return {"configurable": known | {"__pregel_scratchpad": scratchpad}}


def caller_position(config: RunnableConfig) -> list[Any]:
    """What tells apart the `Send`s to one node, and the calls in one `ToolNode`."""
    return [config["metadata"].get(key) for key in ("langgraph_path", "lc_tool_call_id")]


def node_step(config: RunnableConfig) -> Any:
    """The number of the step in which the running node was started."""
    return config["metadata"].get("langgraph_step")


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


def is_overwrite(write: Any) -> bool:
    """Whether a write was made by `overwrite`."""
    return isinstance(write, dict) and write.keys() == {"__overwrite__"}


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


class InterceptedGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """A graph that sees each run and each `update_state` before LangGraph stores anything.

    Its own step limit also holds where LangChain or LangGraph would fill in a default, as `batch`
    and `astream_events` do.
    """

    @classmethod
    def of(cls, graph: Graph, config: RunnableConfig | None) -> Graph:
        """`graph.with_config(config)`, as an instance of this class."""
        graph = graph.with_config(config)
        graph.__class__ = cls
        return graph

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        """Give the input and config to run with, or raise."""
        yield from ()
        return input, config

    def around_chunks(
        self, chunks: Generator[Any, None, None], config: Any
    ) -> Generator[Any, None, None]:
        """Pass on what a sync run yields."""
        return chunks

    def on_reader_gone(self, config: Any) -> None:
        """Called when an async stream is closed early, before LangGraph cancels its nodes."""

    def begin_run(self, config: Any) -> Steps[None]:
        """Called with the config from `before_run`. Whatever happens next, `after_run` follows."""
        yield from ()

    def after_run(self, config: Any, error: BaseException | None) -> Steps[None]:
        """Called when LangGraph has stored all that it will, with what the run raised."""
        yield from ()

    def amend_state(
        self, state: StateSnapshot, saver: Any, subgraphs: bool
    ) -> Steps[StateSnapshot]:
        """Give what `get_state` returns for the latest checkpoint."""
        yield from ()
        return state

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        """Give the updates to apply, or raise."""
        yield from ()
        return supersteps

    def _with_own_limit(self, config: Any) -> Any:
        given = (config or {}).get("recursion_limit")
        # A config that LangChain has completed has all of these keys. A user's seldom does.
        filled_in = given == DEFAULT_RECURSION_LIMIT and (
            config.keys() >= _FILLED_IN or is_nested(config)
        )
        if filled_in or given is _config.DEFAULT_RECURSION_LIMIT:
            return {**config, "recursion_limit": own_step_limit(self)}
        return config

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        input, config = run_steps(self.before_run(input, self._with_own_limit(config)))
        try:
            run_steps(self.begin_run(config))
            yield from self.around_chunks(
                cast(Any, super().stream(input, config, **kwargs)), config
            )
        except BaseException as error:
            run_steps(self.after_run(config, error))
            raise
        run_steps(self.after_run(config, None))

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        input, config = await arun_steps(self.before_run(input, self._with_own_limit(config)))
        try:
            await arun_steps(self.begin_run(config))
            async with aclosing(cast(Any, super().astream(input, config, **kwargs))) as chunks:
                async for chunk in chunks:
                    try:
                        yield chunk
                    except GeneratorExit:
                        self.on_reader_gone(config)
                        raise
        except BaseException as error:
            await arun_steps(self.after_run(config, error))
            raise
        await arun_steps(self.after_run(config, None))

    def get_state(self, config: Any, *, subgraphs: bool = False) -> StateSnapshot:
        return run_steps(self._get_state(config, subgraphs))

    async def aget_state(self, config: Any, *, subgraphs: bool = False) -> StateSnapshot:
        return await arun_steps(self._get_state(config, subgraphs))

    def _get_state(self, config: Any, subgraphs: bool) -> Steps[StateSnapshot]:
        state: StateSnapshot = yield method(super(), "get_state", config, subgraphs=subgraphs)
        known = config.get("configurable", {})
        is_own = checkpointer_of(config) or not known.get("checkpoint_ns")
        if not is_own or known.get("checkpoint_id"):
            return state
        saver = checkpointer_of(config) or self.checkpointer
        return (yield from self.amend_state(state, saver, subgraphs))

    def bulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
        return super().bulk_update_state(config, run_steps(self.before_update(config, supersteps)))

    async def abulk_update_state(self, config: Any, supersteps: Any) -> RunnableConfig:
        supersteps = await arun_steps(self.before_update(config, supersteps))
        return await super().abulk_update_state(config, supersteps)


def update_unguarded(graph: Graph, config: RunnableConfig, *updates: tuple[Any, str]) -> Step:
    """Apply each update in turn as if from its node, and pass over any `before_update`."""
    steps = [[StateUpdate(*update)] for update in updates]
    return method(CompiledStateGraph, "bulk_update_state", graph, config, steps)


def effective_config(graph: Graph, config: Any) -> RunnableConfig:
    """The config that a call of `graph` will have, with what it inherits from a node around it."""
    return _config.ensure_config(graph.config, config)


def is_nested(config: RunnableConfig) -> bool:
    """Whether a graph that is called with this config is a subgraph."""
    return "__pregel_task_id" in config.get("configurable", {})


def checkpointer_of(config: RunnableConfig, graph: Graph | None = None) -> Any:
    """The checkpointer in use in a node, or the one that `graph` would use, or `None`."""
    own = graph and graph.checkpointer
    found = own is not False and config.get("configurable", {}).get("__pregel_checkpointer", own)
    return found if isinstance(found, BaseCheckpointSaver) else None


def keeps_no_history(checkpointer: Any) -> bool:
    """Whether it keeps only the latest checkpoint, from which no delta channel can be rebuilt."""
    return any("Shallow" in kind.__name__ for kind in type(checkpointer).__mro__)


def is_reentry(config: RunnableConfig, snapshot: StateSnapshot) -> bool:
    """Whether LangGraph will ignore the input and resume, as when a server retries a run."""
    run_id = config.get("metadata", {}).get("run_id")
    return run_id is not None and run_id == (snapshot.metadata or {}).get("run_id")


def is_stored_write(write: Any) -> bool:
    """In a reducer: whether `write` was read back from a checkpointer, rather than just sent.

    LangGraph stores a write before it applies it, and tells a reducer nothing, so the callers are
    the only sign. It is slow, and is meant for a write that has just raised.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("langgraph."):
            name = frame.f_code.co_name
            if name == "replay_writes" or name.endswith("prepare_state_snapshot"):
                return True
            if name == "_first":  # applies the updates of this and every earlier `Command`
                update: Any = getattr(frame.f_locals["self"].input, "_update_as_tuples", tuple)()
                return not any(write is value for _, value in update)
            if name in ("after_tick", "local_read") or name.endswith("perform_superstep"):
                return False
    return False


def stored_sends(saved: CheckpointTuple) -> list[Any]:
    """What each `Send` that is waiting in a checkpoint carries."""
    return [send.arg for send in saved.checkpoint["channel_values"].get("__pregel_tasks", ())]


def earlier_subgraph_run(config: RunnableConfig, metadata: dict[str, Any]) -> Steps[Any]:
    """In a node: the config of the thread's last earlier run with this metadata, or `None`."""
    saver, known = checkpointer_of(config), config["configurable"]
    thread: Any = {"thread_id": known["thread_id"]}
    before = {"configurable": {"checkpoint_id": max(known["checkpoint_map"].values())}}
    # Each run has one input checkpoint, unless it stores nothing until it ends.
    first = {} if known.get("__pregel_durability") == "exit" else {"source": "input"}
    options = {"filter": metadata | first, "before": before}

    async def alist() -> list[CheckpointTuple]:
        return [saved async for saved in saver.alist({"configurable": thread}, **options)]

    found = yield Step(lambda: list(saver.list({"configurable": thread}, **options)), alist)
    if not found:
        return None
    latest = max(found, key=lambda saved: saved.checkpoint["id"]).config["configurable"]
    thread |= {"checkpoint_ns": latest["checkpoint_ns"], "__pregel_checkpointer": saver}
    return {"configurable": thread}


def earlier_pause(config: RunnableConfig) -> Steps[tuple[list[Any], list[Any]] | None]:
    """In a node whose last run paused, rather than broke off: its interrupts, and its answers."""
    saved = yield method(checkpointer_of(config), "get_tuple", graph_around(config))
    own = {w[1]: w[2] for w in (saved.pending_writes if saved else ()) if w[0] == node_id(config)}
    return (list(own[INTERRUPT_KEY]), own.get("__resume__", [])) if INTERRUPT_KEY in own else None


def has_inner_checkpoint(config: RunnableConfig) -> Steps[bool]:
    """In a node: whether an earlier run of it called a graph, which would now go on from there."""
    known, saver = config.get("configurable", {}), checkpointer_of(config)
    inner = {key: known.get(key) for key in ("thread_id", "checkpoint_ns")}
    return bool(saver and (yield method(saver, "get_tuple", {"configurable": inner})))


def is_subagent(config: RunnableConfig) -> bool:
    """Whether this runs under the `task` tool of deepagents, which hands on the parent's state."""
    return bool(config.get("configurable", {}).get("ls_agent_type") == "subagent")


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


def declare_subgraph(graph: Graph, node: str, inner: Any) -> None:
    """Say that `node` runs `inner`, for drawings and for `get_state(subgraphs=True)`."""
    if isinstance(inner, PregelProtocol) and getattr(inner, "checkpointer", None) is not False:
        graph.nodes[node].subgraphs = [inner]


def _unwrapped(runnable: Any) -> Any:
    if isinstance(runnable, RunnableBindingBase):
        return _unwrapped(runnable.bound)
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
