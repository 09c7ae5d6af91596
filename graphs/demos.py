"""The scripted templates for LangGraph Server. Each run gets a fresh world."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import refund_desk as desk
from . import team as returns


def refund_desk() -> Any:
    """Run C of the reference example. Give it `{"messages": "Go", "tasks": ["Refund A17"]}`."""
    return desk.build_graph(desk.scripted(desk.RUNS["C: refunds both"]), desk.new_orders())


@asynccontextmanager
async def team() -> AsyncIterator[Any]:
    # In threads, because the server refuses file access on its event loop.
    folder = await asyncio.to_thread(TemporaryDirectory)
    try:
        shop = await asyncio.to_thread(returns.create_shop, Path(folder.name, "shop.db"))
        yield await asyncio.to_thread(returns.build_graph, returns.scripted(), shop)
    finally:
        await asyncio.to_thread(folder.cleanup)
