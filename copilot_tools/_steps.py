"""One body for sync and async: a generator yields each call that may block."""

import asyncio
import inspect
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from math import inf
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar, cast

from langchain_core.runnables import Runnable, RunnableConfig

T = TypeVar("T")


class Step(NamedTuple):
    """One call that may block, in its sync and async forms."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


Steps = Generator[Step, Any, T]

served_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)
"""In a thread that serves an async run: that run's event loop."""
_MAKING_A_LOOP = threading.Lock()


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
        context = copy_context()
        context.run(served_loop.set, asyncio.get_running_loop())
        result = await _result_of(_in_thread(bound, context))
        return await result if inspect.iscoroutine(result) else result

    return Step(run, arun)


def awaited(result: Any) -> Any:
    """What a call comes to, waiting in this thread if it gave a coroutine.

    An async client stays bound to the first loop that it meets. So this uses the loop of the run
    that the thread serves, or else one that lasts as long as the process.
    """
    if not inspect.iscoroutine(result):
        return result
    loop = served_loop.get()
    if loop is None or not loop.is_running() or loop is asyncio._get_running_loop():
        with _MAKING_A_LOOP:
            loop = _lasting_loop(os.getpid())
    if loop is asyncio._get_running_loop():  # it cannot wait for itself
        return call(lambda: result).run()
    return asyncio.run_coroutine_threadsafe(result, loop).result()


def on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on a new event loop, which no other code can hold up, and wait for it."""

    def run() -> T:
        with asyncio.Runner(loop_factory=_LoopWithoutPool) as runner:
            return runner.run(coroutine)

    return _in_thread(run, copy_context()).result()  # this thread may have a loop


class _LoopWithoutPool(asyncio.SelectorEventLoop):
    """A loop waits for its own pool as it closes, so a slow name lookup would outlast a timeout."""

    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> Any:
        return await _result_of(_in_thread(partial(socket.getaddrinfo, *args, **kwargs), Context()))


@cache
def _lasting_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    _in_thread(loop.run_forever, Context())
    return loop


def sleep(seconds: float) -> Step:
    """Wait, without blocking an event loop."""
    return wait_at_most(Future(), seconds)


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


def wait_at_most(future: Future[Any], seconds: float) -> Step:
    """Wait until the future is done or the time is up. Neither raises or cancels anything."""
    limit = None if seconds == inf else seconds

    def run() -> None:
        done = threading.Event()  # `futures.wait` would sleep through a cancellation
        future.add_done_callback(lambda _: done.set())
        done.wait(limit)

    async def arun() -> None:
        loop = asyncio.get_running_loop()
        done = asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                await done.wait()

    return Step(run, arun)


def is_async() -> Step:
    """Tell whether this body is being run on the event loop."""
    return Step(lambda: False, partial(asyncio.sleep, 0, True))


class Threads:
    """A pool that grows as needed. Unlike an executor's, its threads are not waited for at exit."""

    def __init__(self) -> None:
        self._work = SimpleQueue[Callable[[], None] | None]()
        self._idle = threading.Semaphore(0)
        self._count = 0

    def submit(self, function: Callable[[], None]) -> None:
        self._work.put(function)
        if not self._idle.acquire(blocking=False):
            self._count += 1
            threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        """Let each thread end once it is idle."""
        for _ in range(self._count):
            self._work.put(None)

    def _serve(self) -> None:
        while function := self._work.get():
            function()
            del function
            self._idle.release()


class Background:
    """A body that runs beside its caller. `future` gets what it returns or raises."""

    def __init__(self, steps: Steps[Any], context: Context | None = None) -> None:
        self._steps = steps
        self._context = copy_context() if context is None else context
        self._task: asyncio.Task[Any] | None = None
        self.future = Future[Any]()
        self.future.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def start(self, threads: Threads | None = None, *, cancellable: bool = False) -> Step:
        """Start it on a thread, or on the event loop. If `cancellable`, the thread has a loop."""

        def run() -> None:
            if threads:
                threads.submit(self.run_here)
            else:
                _in_thread(self._run_a_loop if cancellable else self._run, self._context)

        async def arun() -> None:
            loop = asyncio.get_running_loop()
            self._task = loop.create_task(self._on_loop(), context=self._context)
            # A task that is cancelled before it begins runs none of its code.
            self._task.add_done_callback(self._never_began)

        return Step(run, arun)

    def run_here(self) -> None:
        """Run it to its end in the caller's thread."""
        self._context.run(self._run)

    def cancel(self) -> None:
        """Cancel it if it is on an event loop. A thread cannot be stopped."""
        if self._task:
            with suppress(RuntimeError):  # the loop has been closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _run(self) -> None:
        _settle(self.future, partial(run_steps, self._steps))

    def _run_a_loop(self) -> None:
        asyncio.run(self._on_loop())

    async def _on_loop(self) -> None:
        self._task = asyncio.current_task()
        try:
            result = await arun_steps(self._steps)
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)

    def _never_began(self, _: object) -> None:
        if not self.future.done():
            self.future.set_exception(asyncio.CancelledError())


def _in_thread(function: Callable[[], T], context: Context) -> Future[T]:
    """The thread is a daemon, so that one which hangs does not keep the process from ending."""
    future = Future[T]()
    future.set_running_or_notify_cancel()
    threading.Thread(
        target=_settle, args=(future, partial(context.run, function)), daemon=True
    ).start()
    return future


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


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


def run_steps_beside(loop: asyncio.AbstractEventLoop | None, body: Callable[[], Steps[T]]) -> T:
    """Run a body in a thread that serves an async run, whose checkpointer may have no sync form."""
    try:
        return run_steps(body())
    except NotImplementedError:
        if loop is None:
            raise
    return asyncio.run_coroutine_threadsafe(arun_steps(body()), loop).result()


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
        self._body = body
        self.name = name

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return run_steps(self._body(input, config or {}))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await arun_steps(self._body(input, config or {}))
