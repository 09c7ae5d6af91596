"""Find the checkpoints of a graph and of its subgraphs."""

from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel import _checkpoint
from langgraph.types import StateSnapshot

from .._steps import Step, Steps, method
from .channels import Channel
from .graphs import Graph
from .nodes import FIRST_STEP, graph_namespace
from .scratch import ScratchSaver


def stored_run(config: RunnableConfig, checkpointer: Any, node: str = "") -> RunnableConfig:
    """A config that reads the latest checkpoint of a graph, or of its subgraph at `name:id`."""
    known = config["configurable"]
    namespace = "|".join(filter(None, [known.get("checkpoint_ns"), node]))
    return stored_at(checkpointer, known["thread_id"], namespace)


def stored_at(checkpointer: Any, thread_id: Any, namespace: str) -> RunnableConfig:
    """A config that reads the latest checkpoint in a namespace."""
    address = {"thread_id": str(thread_id), "checkpoint_ns": namespace}
    return {"configurable": {**address, "__pregel_checkpointer": checkpointer}}


def graph_around(config: RunnableConfig) -> RunnableConfig:
    """In a node: the `stored_run` of the node's own graph."""
    thread_id = config["configurable"]["thread_id"]
    return stored_at(checkpointer_of(config), thread_id, graph_namespace(config))


def checkpointer_of(config: RunnableConfig, graph: Graph | None = None) -> Any:
    """The checkpointer in use in a node, or the one that `graph` would use, or `None`."""
    own = graph and graph.checkpointer
    found = own is not False and config.get("configurable", {}).get("__pregel_checkpointer", own)
    is_real = isinstance(found, BaseCheckpointSaver) and not isinstance(found, ScratchSaver)
    return found if is_real else None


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


def list_checkpoints(saver: Any, config: RunnableConfig, **options: Any) -> Step:
    """What the saver's `list` gives, newest first."""

    def read() -> list[CheckpointTuple]:
        for _ in range(10):
            with suppress(RuntimeError):  # InMemorySaver, while another thread adds to it
                return list(saver.list(config, **options))
        return list(saver.list(config, **options))

    async def aread() -> list[CheckpointTuple]:
        return [saved async for saved in saver.alist(config, **options)]

    return Step(read, aread)


def subgraph_runs(config: RunnableConfig, metadata: dict[str, Any]) -> Steps[list[CheckpointTuple]]:
    """A checkpoint of each run in the thread with this metadata that got past one node."""
    thread: RunnableConfig = {
        "configurable": {"thread_id": str(config["configurable"]["thread_id"])}
    }
    wanted = metadata | {"step": FIRST_STEP}
    return list((yield list_checkpoints(checkpointer_of(config), thread, filter=wanted)))


def ran_beside(saver: Any, thread_id: Any, own_id: str, other_id: str) -> Steps[bool]:
    """Whether two runs of the outermost graph have forked, though nobody went back on purpose."""
    ids = sorted([own_id, other_id])
    while ids[0] != ids[1]:
        address = {"thread_id": str(thread_id), "checkpoint_ns": "", "checkpoint_id": ids[1]}
        saved = yield method(saver, "get_tuple", {"configurable": address})
        if saved is None or saved.metadata.get("source") in ("fork", "update"):
            return False
        if saved.parent_config is None:
            return True
        ids = sorted([ids[0], saved.parent_config["configurable"]["checkpoint_id"]])
    return ids[0] != other_id


def was_dropped(saver: Any, thread_id: Any, checkpoint_id: str) -> Steps[bool]:
    """Whether the outermost graph never finished its step from this checkpoint.

    New input, or `update_state`, makes LangGraph drop such a step with all that it has done.
    """
    root: RunnableConfig = {"configurable": {"thread_id": str(thread_id), "checkpoint_ns": ""}}
    following = None
    while page := (
        yield list_checkpoints(saver, root, before=following and following.config, limit=16)
    ):
        later = [saved for saved in page if saved.checkpoint["id"] > checkpoint_id]
        following = later[-1] if later else following
        if len(later) < len(page):
            break
    return following is None or following.metadata.get("source") != "loop"


def stored_value(saver: Any, config: RunnableConfig, key: str, channel: Channel) -> Steps[Any]:
    """What a checkpoint holds under a key of the state, or `None` if it was never stored."""
    saved = yield method(saver, "get_tuple", config)
    if saved is None:
        return None
    given = ({key: channel}, saved.checkpoint)
    options = {"saver": saver, "config": saved.config}
    channels, _ = yield Step(
        partial(_checkpoint.channels_from_checkpoint, *given, **options),
        partial(_checkpoint.achannels_from_checkpoint, *given, **options),
    )
    return channels[key].get()


def is_pruned(saver: Any, config: RunnableConfig, key: str) -> Steps[bool]:
    """Whether something has been deleted from which this delta channel is rebuilt.

    LangGraph would rebuild it from what is left, without a word.
    """
    saved = yield method(saver, "get_tuple", config)
    if saved is None or key not in saved.checkpoint["channel_versions"]:
        return False
    if key in saved.checkpoint["channel_values"]:
        return False
    histories = yield method(
        saver, "get_delta_channel_history", config=saved.config, channels=[key]
    )
    updates, _ = saved.metadata.get("counters_since_delta_snapshot", {}).get(key, (0, 0))
    if len(histories[key]["writes"]) < updates:
        return True
    if "seed" in histories[key]:
        return False
    # With no snapshot the history must reach back to the start, which is quick to look for.
    address = {name: saved.config["configurable"][name] for name in ("thread_id", "checkpoint_ns")}
    if (yield list_checkpoints(saver, {"configurable": address}, filter={"step": -1}, limit=1)):
        return False
    while saved and saved.parent_config:
        saved = yield method(saver, "get_tuple", saved.parent_config)
    return saved is None


def has_inner_checkpoint(config: RunnableConfig) -> Steps[bool]:
    """In a node: whether an earlier run of it called a graph, which would now go on from there."""
    known = config.get("configurable", {})
    saver = checkpointer_of(config)
    inner = {key: known.get(key) for key in ("thread_id", "checkpoint_ns")}
    return bool(saver and (yield method(saver, "get_tuple", {"configurable": inner})))


def last_input(config: RunnableConfig) -> Steps[Any]:
    """In a node: the latest input of its graph that has been stored, or `None`."""
    address = graph_around(config)
    found = yield list_checkpoints(
        checkpointer_of(config), address, filter={"source": "input"}, limit=1
    )
    return found[0].checkpoint["channel_values"].get("__start__") if found else None
