"""One body for sync and async: a generator yields each call that may block."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from langchain_core.runnables import Runnable, RunnableConfig

T = TypeVar("T")


class Step(NamedTuple):
    """One call that may block, in its sync and async forms."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


Steps = Generator[Step, Any, T]


def call(function: Callable[..., Any], *args: Any) -> Step:
    """Call a plain or an async function."""

    def bound() -> Any:
        try:
            return function(*args)
        except StopIteration as error:  # it would end a generator, and no asyncio future takes it
            raise RuntimeError("the function raised StopIteration") from error

    def run() -> Any:
        result = bound()
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # this thread may have a loop, as in Jupyter
                return thread.submit(copy_context().run, asyncio.run, result).result()
        return result

    async def arun() -> Any:
        if inspect.iscoroutinefunction(function):
            return await bound()
        # A thread of its own: the loop's shared pool has only cores + 4.
        thread = ThreadPoolExecutor(1)
        future = thread.submit(copy_context().run, bound)
        thread.shutdown(wait=False)
        result = await _result_of(future)
        return await result if inspect.iscoroutine(result) else result

    return Step(run, arun)


def method(target: Any, name: str, *args: Any, **kwargs: Any) -> Step:
    """Call a method that has an async twin, such as `get_state` and `aget_state`."""
    return Step(*(partial(getattr(target, n), *args, **kwargs) for n in (name, f"a{name}")))


def wait(future: Future[Any]) -> Step:
    """Wait for a future from another thread or process."""
    return Step(future.result, partial(_result_of, future))


async def _result_of(future: Future[Any]) -> Any:
    try:
        return await asyncio.wrap_future(future)
    except TimeoutError:  # asyncio makes a new one, without the traceback and notes
        return future.result()


def run_steps(steps: Steps[T]) -> T:
    """Run a body in this thread, sending it each call's result or exception."""
    resume: Callable[[], Step] = partial(next, steps)
    while True:
        try:
            step = resume()
        except StopIteration as stop:
            return cast(T, stop.value)
        try:
            resume = partial(steps.send, step.run())
        except BaseException as error:
            resume = partial(steps.throw, error)


async def arun_steps(steps: Steps[T]) -> T:
    """Run a body on the event loop."""
    resume: Callable[[], Step] = partial(next, steps)
    while True:
        try:
            step = resume()
        except StopIteration as stop:
            return cast(T, stop.value)
        try:
            resume = partial(steps.send, await step.arun())
        except BaseException as error:
            resume = partial(steps.throw, error)


class StepsNode(Runnable[Any, Any]):
    """A graph node that runs `body(state, config)`.

    `Runnable` derives streaming, batching and events from `invoke` and `ainvoke`. Neither opens a
    trace of its own: LangGraph traces the node already, and a second costs a third of a small task.
    """

    def __init__(self, body: Callable[[Any, RunnableConfig], Steps[Any]], name: str) -> None:
        self._body, self.name = body, name

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return run_steps(self._body(input, config or {}))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await arun_steps(self._body(input, config or {}))
