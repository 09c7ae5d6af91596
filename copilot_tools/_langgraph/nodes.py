"""What the code in a running node can learn from its config."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

FIRST_STEP = 1
"""The number of the step in which a new graph runs its first node."""


def node_namespace(config: RunnableConfig) -> str:
    """The running node and those around it, as `name:id|name:id`. A resume keeps the ids."""
    return str(config.get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def running_node() -> str:
    """The `node_namespace` of the code that calls this. It is quick, and empty outside a graph."""
    return node_namespace(var_child_runnable_config.get() or {})


def stored_node() -> str:
    """The same for the innermost node that a resume can tell from the others.

    A graph with `checkpointer=False` starts anew, and so is a part of the node that calls it.
    """
    config = stored = var_child_runnable_config.get() or {}
    while (loop := _loop_of(config)) and loop.is_nested:
        config = loop.config
        if loop.checkpointer is None:
            stored = config
    return node_namespace(stored)


def _loop_of(config: RunnableConfig) -> Any:
    call = config.get("configurable", {}).get("__pregel_call")
    return getattr(getattr(call, "keywords", {}).get("schedule_task"), "__self__", None)


def running_tool_call() -> str | None:
    """The id of the tool call that the code which calls this is in."""
    metadata = (var_child_runnable_config.get() or {}).get("metadata", {})
    return cast(str | None, metadata.get("lc_tool_call_id"))


def _scratchpad() -> Any:
    return (
        (var_child_runnable_config.get() or {}).get("configurable", {}).get("__pregel_scratchpad")
    )


def node_id(config: RunnableConfig) -> str:
    """In a node: the id of this run of it, which a resume keeps."""
    return cast(str, config["configurable"]["__pregel_task_id"])


def read_state(config: RunnableConfig, key: str) -> Any:
    """In a node: a value of the graph's state that is not in the node's input."""
    return config["configurable"]["__pregel_read"](key)


def run_control(config: RunnableConfig) -> Any:
    """In a node: the `RunControl` through which the run may be asked to drain."""
    return config["configurable"]["__pregel_runtime"].control


def is_replay(config: RunnableConfig) -> bool:
    """In a node: whether the run has gone back to a checkpoint, to take another way from there."""
    return config["configurable"].get("__pregel_replay_state") is not None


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


def is_nested(config: RunnableConfig) -> bool:
    """Whether a graph that is called with this config is a subgraph."""
    return "__pregel_task_id" in config.get("configurable", {})


def is_subagent(config: RunnableConfig) -> bool:
    """Whether this runs under the `task` tool of deepagents, which hands on the parent's state."""
    return bool(config.get("configurable", {}).get("ls_agent_type") == "subagent")


def root_checkpoint(config: RunnableConfig) -> str | None:
    """In a node: the id of the checkpoint at which the outermost graph stands.

    A resume and a retry keep it, and no other job has it, with a checkpointer or without.
    """
    checkpoints = config.get("configurable", {}).get("checkpoint_map", {})
    return next(iter(checkpoints.values()), None)


def node_run(config: RunnableConfig) -> object:
    """In a node: an object that all code in this run of the node shares with no other."""
    return config["configurable"].get("__pregel_scratchpad")


def event_namespace(metadata: Any) -> str:
    """The `node_namespace` of the code that a LangChain callback reports on."""
    return node_namespace({"metadata": metadata or {}})


def graph_namespace(config: RunnableConfig) -> str:
    """In a node: the namespace in which the node's own graph keeps its checkpoints."""
    return str(config["configurable"]["checkpoint_ns"].rpartition("|")[0])


def run_loop(config: RunnableConfig) -> Any:
    """In a node, also one in a thread: the event loop of an async run, or else `None`."""
    start_task = config.get("configurable", {}).get("__pregel_call")
    return getattr(start_task, "keywords", {}).get("loop")


def node_attempt(config: RunnableConfig) -> int:
    """In a node: how many times its `RetryPolicy` has started it, this time included."""
    runtime = config.get("configurable", {}).get("__pregel_runtime")
    return getattr(getattr(runtime, "execution_info", None), "node_attempt", 1)


def without_call_numbers(namespace: str) -> str:
    """A subgraph's namespace without the number that tells a node's calls, or retries, apart."""
    return re.sub(r"\|\d+(?=\||$)", "", namespace)


def agent_name(config: RunnableConfig) -> str:
    """The `name` that `create_agent` gave the running agent, which is empty if it has none."""
    return str(config.get("metadata", {}).get("lc_agent_name") or "")


def keep_out_of_cache(config: RunnableConfig) -> None:
    """Keep LangGraph from caching what the running node writes, and what those around it do.

    A cached verdict would be given to a later run without a check. A node cannot opt out of the
    `cache_policy` of `set_node_defaults`, so this takes the key off the task that is running.
    """
    start_task = config.get("configurable", {}).get("__pregel_call")
    if not isinstance(start_task, partial):
        return
    if task := start_task.args[0]():
        object.__setattr__(task, "cache_key", None)
    keep_out_of_cache(start_task.keywords["schedule_task"].__self__.config)


def running_callback() -> UUID | None:
    """The id by which LangChain's callbacks know the node, chain or tool that is running."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return getattr(callbacks, "parent_run_id", None)


def event_position(metadata: Any, tags: Sequence[str] | None) -> tuple[int, int] | None:
    """For a node that a callback reports on: its step, and its rank among that step's `Send`s.

    A function with `@task` is in no step of its own, and gives `None`.
    """
    if not any(tag.startswith("graph:step:") for tag in tags or ()):
        return None
    rank = metadata["langgraph_path"][1]
    return metadata["langgraph_step"], rank if isinstance(rank, int) else -1


def read_running_state(keys: Iterable[str]) -> dict[str, Any]:
    """Those of these keys that have a value in the state of the graph whose node is running."""
    config = var_child_runnable_config.get() or {}
    values: dict[str, Any] = {}
    for key in keys:
        with suppress(KeyError):  # no graph is running, or its state lacks the key
            values |= config["configurable"]["__pregel_read"]([key])
    return values


def outside_the_graph(config: RunnableConfig) -> RunnableConfig:
    """A node's config for code that is no part of its step, and keeps nothing in its checkpoints.

    The user's own settings stay, with the callbacks, the context and the store.
    """
    own = {
        key: value
        for key, value in config.get("configurable", {}).items()
        if key == "__pregel_runtime" or not key.startswith(("__", "checkpoint_"))
    }
    return {**config, "configurable": own}
