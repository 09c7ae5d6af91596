"""Nodes that hold the ledger's lock while they run, so that two batches take turns.

Each is compared with all that the other has recorded. One that has waited two minutes raises
`CannotRun`.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from .ledger import Ledger
from .storage import POLL_SECONDS, InUse, lock, try_lock

WAIT_SECONDS = 120


def with_lock(ledger: Ledger, node: Callable[[Any], Any]) -> Runnable[Any, Any]:
    """The node, which waits for the lock and raises `CannotRun` if it waits too long."""
    inner = RunnableLambda(node)

    def locked(state: Any, config: RunnableConfig) -> Any:
        with lock(ledger, WAIT_SECONDS):
            return inner.invoke(state, config)

    async def locked_async(state: Any, config: RunnableConfig) -> Any:
        held = await _lock_async(ledger)
        try:
            return await inner.ainvoke(state, config)
        finally:
            await asyncio.to_thread(held.close)

    return RunnableLambda(locked, locked_async)


async def _lock_async(ledger: Ledger) -> ExitStack:
    """It waits in no thread, since the batch that has the lock may need them all."""
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            return await asyncio.to_thread(try_lock, ledger)
        except InUse:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)
