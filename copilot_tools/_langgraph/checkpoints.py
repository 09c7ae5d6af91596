"""Find the checkpoints of a graph and of its subgraphs."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import StateSnapshot

from .._steps import Step, Steps, method
from .graphs import Graph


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


def stored_sends(saved: CheckpointTuple) -> list[Any]:
    """What each `Send` that is waiting in a checkpoint carries."""
    return [send.arg for send in saved.checkpoint["channel_values"].get("__pregel_tasks", ())]


def earlier_subgraph_run(config: RunnableConfig, metadata: dict[str, Any]) -> Steps[Any]:
    """In a node: the config of the thread's last earlier run with this metadata, or `None`."""
    saver = checkpointer_of(config)
    known = config["configurable"]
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


def has_inner_checkpoint(config: RunnableConfig) -> Steps[bool]:
    """In a node: whether an earlier run of it called a graph, which would now go on from there."""
    known = config.get("configurable", {})
    saver = checkpointer_of(config)
    inner = {key: known.get(key) for key in ("thread_id", "checkpoint_ns")}
    return bool(saver and (yield method(saver, "get_tuple", {"configurable": inner})))
