"""Let a graph that has no checkpointer go on from the step that raised."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver


class _ByReference:
    """With no checkpointer, a state may hold objects that cannot be serialised."""

    def dumps_typed(self, value: Any) -> tuple[str, Any]:
        return "object", value.copy() if type(value) is dict else value

    def loads_typed(self, stored: tuple[str, Any]) -> Any:
        value = stored[1]
        return value.copy() if type(value) is dict else value


class ScratchSaver(InMemorySaver):
    """The checkpointer of one run of one graph. A subgraph stores in it only when it raises."""

    def __init__(self) -> None:
        super().__init__(serde=_ByReference())

    def attached(self, config: RunnableConfig, *, resumes: bool) -> RunnableConfig:
        """The config with which a graph uses this saver, and goes on from it if it `resumes`."""
        own = {
            "__pregel_checkpointer": self,
            "__pregel_durability": "exit",
            "__pregel_resuming": resumes,
        }
        # An empty thread id is as false as none, and LangGraph leaves it out of the metadata.
        known = {"checkpoint_ns": "", **config.get("configurable", {})}
        known["thread_id"] = known.get("thread_id") or ""
        return {**config, "configurable": known | own}
