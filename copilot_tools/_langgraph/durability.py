"""Make sure that a step has been stored before the work that follows it begins."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.pregel._loop import PregelLoop

from .._steps import Steps, method, wait_at_most
from .checkpoints import checkpointer_of

DURABILITY = "__pregel_durability"
"""The key in `configurable` through which a graph passes its `durability` to its subgraphs."""

_PATIENCE = 60.0


class _NothingToStore:
    def result(self) -> None:
        """There is no write to wait for."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


# With durability="sync", LangGraph 1.3 raises AttributeError in a subgraph that has no
# checkpointer, since it waits for a write that was never made. Our graphs always ask for "sync",
# so this gives that wait a default.
PregelLoop._put_checkpoint_fut = _NothingToStore()  # type: ignore[assignment]


def durability_of(config: RunnableConfig) -> str:
    """When the graph that has this config stores its steps: `sync`, `async` or `exit`."""
    return str(config.get("configurable", {}).get(DURABILITY, "async"))


def wait_until_stored(config: RunnableConfig) -> Steps[None]:
    """In a node: wait for the checkpoints from which a resume would come back to this node."""
    for namespace in config["configurable"].get("checkpoint_map", ()):
        yield from wait_for_checkpoint(config, namespace, lambda _: True)


def wait_for_checkpoint(
    config: RunnableConfig, namespace: str, is_ready: Callable[[CheckpointTuple], bool]
) -> Steps[None]:
    """In a node: wait for what a graph around it is storing in the background, if anything."""
    if durability_of(config) == "exit":
        return
    known = config["configurable"]
    address: dict[str, Any] = {
        "thread_id": str(known["thread_id"]),
        "checkpoint_ns": namespace,
        "checkpoint_id": known["checkpoint_map"][namespace],
    }
    deadline = time.monotonic() + _PATIENCE
    pause = 0.001
    while time.monotonic() < deadline:
        saved = yield method(checkpointer_of(config), "get_tuple", {"configurable": address})
        if saved and is_ready(saved):
            return
        yield wait_at_most(Future(), pause)
        pause = min(2 * pause, 0.25)
    raise TimeoutError(
        f"The checkpointer has not stored the last step in {_PATIENCE:.0f} seconds, so no work "
        "that could be repeated was started."
    )
