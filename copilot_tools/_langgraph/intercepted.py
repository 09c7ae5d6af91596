"""A graph that sees each call before LangGraph does."""

from collections.abc import Generator
from contextlib import aclosing, closing
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import DEFAULT_RECURSION_LIMIT
from langgraph._internal import _config
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import StateSnapshot, StateUpdate

from .._steps import Step, Steps, arun_steps, method, run_steps
from .checkpoints import checkpointer_of
from .durability import DURABILITY
from .graphs import Graph, own_step_limit
from .nodes import is_nested

_FILLED_IN = {"tags", "metadata", "callbacks", "configurable"}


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

    def begin_run(self, input: Any, config: Any) -> Steps[Any]:
        """Given what `before_run` gave, give the input. Whatever happens, `after_run` follows."""
        yield from ()
        return input

    def is_pausing(self, config: Any) -> bool:
        """Whether the run has paused, so that LangGraph has only to store that and to say so."""
        return False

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

    def _prepared(self, input: Any, config: Any, options: dict[str, Any]) -> Steps[tuple[Any, Any]]:
        config = self._with_own_limit(config)
        if durability := options.pop("durability", None):
            known = {**(config or {}).get("configurable", {}), DURABILITY: durability}
            config = {**(config or {}), "configurable": known}
        return self.before_run(input, config)

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        input, config = run_steps(self._prepared(input, config, kwargs))
        # A reader often answers a question inside its loop, so by then this run must have ended.
        last_chunks = []
        try:
            input = run_steps(self.begin_run(input, config))
            chunks = self.around_chunks(cast(Any, super().stream(input, config, **kwargs)), config)
            with closing(chunks):
                for chunk in chunks:
                    if self.is_pausing(config):
                        last_chunks.append(chunk)
                    else:
                        yield chunk
        except BaseException as error:
            run_steps(self.after_run(config, error))
            raise
        run_steps(self.after_run(config, None))
        yield from last_chunks

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        input, config = await arun_steps(self._prepared(input, config, kwargs))
        last_chunks = []
        try:
            input = await arun_steps(self.begin_run(input, config))
            async with aclosing(cast(Any, super().astream(input, config, **kwargs))) as chunks:
                async for chunk in chunks:
                    if self.is_pausing(config):
                        last_chunks.append(chunk)
                        continue
                    try:
                        yield chunk
                    except GeneratorExit:
                        self.on_reader_gone(config)
                        raise
        except BaseException as error:
            await arun_steps(self.after_run(config, error))
            raise
        await arun_steps(self.after_run(config, None))
        for chunk in last_chunks:
            yield chunk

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
