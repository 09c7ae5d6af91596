"""Work that a node starts, and that outlasts the node's step."""

import asyncio
from collections.abc import Sequence
from contextvars import Context, copy_context
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.func import entrypoint
from langgraph.pregel import _algo

from .._steps import Background, Steps, method


class DetachedNode:
    """Work that a node starts, and that outlasts the node's step.

    To the code inside, it is one more run of that node. It has a namespace of its own, in which
    subgraphs keep their checkpoints and from which interrupts take their ids.
    """

    def __init__(
        self,
        config: RunnableConfig,
        namespace: str,
        *,
        resumes: bool,
        has_checkpointer: bool = True,
    ) -> None:
        self.config = _as_node(config, namespace, namespace.rpartition(":")[2], resumes)
        self._known = self.config["configurable"]
        self._writes: list[tuple[str, Any]] = []
        self._known |= {"__pregel_send": self._writes.extend, "__pregel_call": self._call}
        if not has_checkpointer:
            self._known["__pregel_checkpointer"] = None
        self._resumes = resumes
        self.answer((), {})

    def answer(self, earlier: Sequence[Any], by_id: dict[str, Any]) -> None:
        """Give it the answers that it has had, and new ones by the ids of their interrupts."""
        known = self._known
        known["__pregel_resume_map"] = by_id
        own_id = known["__pregel_task_id"]
        steps = known["__pregel_scratchpad"]
        stored = [(own_id, "__resume__", list(earlier))]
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
            # Under the subgraph's callbacks, so that whoever listens to that hears of the task.
            own = options | {"callbacks": config["callbacks"]}
            return config["configurable"]["__pregel_call"](function, arguments, **own)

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
