"""Keep a thread that a tool starts, or work that it gives to a pool, inside the tool's scope.

Python starts a thread with no context, so its writes would look like another program's.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import cache, partial, wraps
from typing import Any, cast

from ...verify.worlds.recording import Writer, writers
from .scopes import Scope


@cache
def follow_threads() -> None:
    """Wrap `Thread.start` and `ThreadPoolExecutor.submit`. Outside a scope they are unchanged."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_scope(thread: threading.Thread) -> None:
        if running := _running():
            vars(thread)["run"] = partial(_writing_as, running, thread.run)
        start(thread)

    @wraps(submit)
    def submit_in_scope(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (running := _running()):
            return submit(pool, work, *args, **kwargs)
        # A thread that the pool starts for this will serve others too, so it gets no scope.
        scoped = partial(_writing_as, running, work, *args, **kwargs)
        return _writing_as({}, submit, pool, scoped)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_scope  # type: ignore[method-assign, assignment]


def in_background(work: Callable[[], None]) -> None:
    """Start work of the journal's own on a thread that is in no scope."""
    Context().run(threading.Thread(target=work, daemon=True).start)


def _running() -> dict[str, Writer]:
    return {name: cast(Scope, scope).in_running_node() for name, scope in writers.get().items()}


def _writing_as(
    scopes: Mapping[str, Writer], work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = writers.set(scopes)
    try:
        return work(*args, **kwargs)
    finally:
        writers.reset(token)
