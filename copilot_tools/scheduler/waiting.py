"""Atomic attempts wait for each other's locks. Make sure that the one with the lock can go on."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig

from .._langgraph.checkpoints import checkpointer_of
from .._steps import Steps, call, is_async
from ..attempts.pipeline import Pipeline
from ..verify.worlds.recording import RecordingWorld

logger = logging.getLogger(__name__)
_THREADS_FOR_AN_ATTEMPT = 16
_extra_threads: WeakKeyDictionary[ThreadPoolExecutor, int] = WeakKeyDictionary()


def width_for_waiting(pipeline: Pipeline, width: int, config: RunnableConfig) -> Steps[int]:
    """How many attempts may run at once. It raises if one would wait for itself."""
    world = pipeline.checker.world
    runners = pipeline.runners
    if not isinstance(world, RecordingWorld) or not any(runner.is_atomic for runner in runners):
        return width
    stores_steps = any(runner.worker.graph for runner in runners) or pipeline.checker.effects
    if checkpointer_of(config) and (stores_steps or width > 1):
        yield call(world._refuse_checkpoints_inside, str(config["configurable"]["thread_id"]))
    if width == 1 or not (yield is_async()):
        return width
    if world._writers_block_each_other() and any(r.worker.has_async_code for r in runners):
        logger.warning("Tasks take turns, because async code on a sync SQLite engine cannot wait.")
        return 1
    yield from _add_threads(width * _THREADS_FOR_AN_ATTEMPT)
    return width


def _add_threads(count: int) -> Steps[None]:
    """LangChain runs sync tools on the loop's few threads, which waiting tools would all take."""
    loop = asyncio.get_running_loop()
    yield call(asyncio.to_thread, int)  # so that the loop has made its executor
    executor = getattr(loop, "_default_executor", None)
    if executor is None:  # uvloop hides it
        loop.set_default_executor(ThreadPoolExecutor(count + 32))
    elif (missing := count - _extra_threads.get(executor, 0)) > 0:
        executor._max_workers += missing
        _extra_threads[executor] = count
