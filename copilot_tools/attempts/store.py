"""Store a value in the checkpointer at once, without waiting for the graph's step to end.

Each value is a checkpoint in a namespace of its own, so any checkpointer can hold it, and it is
deleted with its thread.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, empty_checkpoint

from .._errors import refuse_newer
from .._langgraph.checkpoints import checkpointer_of, list_checkpoints
from .._steps import Step, Steps, method
from ..tasks.records import digest

LOG_VERSION = 1
NAMESPACE = "task_log"


class LogStore(NamedTuple):
    """One append-only list of values in a thread."""

    saver: Any
    address: RunnableConfig

    @classmethod
    def of(cls, config: RunnableConfig, *name: Any) -> "LogStore | None":
        """The list with this name, or `None` if the run has no checkpointer."""
        if (saver := checkpointer_of(config)) is None:
            return None
        thread_id = str(config["configurable"]["thread_id"])
        namespace = f"{NAMESPACE}/{digest(*name)}"
        return cls(saver, {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace}})

    def append(self, value: Mapping[str, Any]) -> Step:
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"log": {"version": LOG_VERSION, "value": value}}
        versions: ChannelVersions = {"log": checkpoint["id"]}
        checkpoint["channel_versions"] = versions
        metadata = {"source": "update", "step": -1, "parents": {}}
        return method(self.saver, "put", self.address, checkpoint, metadata, versions)

    def read(self, limit: int | None = None) -> Steps[list[Any]]:
        """The values, or the last few of them, oldest first."""
        values = []
        for saved in reversed((yield list_checkpoints(self.saver, self.address, limit=limit))):
            stored = saved.checkpoint["channel_values"]["log"]
            refuse_newer("An attempt log", stored["version"], LOG_VERSION)
            values.append(stored["value"])
        return values

    def last(self) -> Steps[Any]:
        """The last value, or `None`."""
        return next(iter((yield from self.read(limit=1))), None)
