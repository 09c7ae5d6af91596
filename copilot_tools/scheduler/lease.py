"""Know whether a thread is being run, or changed, by any process that shares its checkpointer.

A checkpointer has no locks. So each holder stores a lease as a checkpoint in a namespace of its
own, and then looks for others. Of two that come at once, at least one sees the other.
"""

import os
import random
import socket
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

from langgraph.checkpoint.base import empty_checkpoint

from .._errors import SetupError, refuse_newer
from .._steps import Background, Step, Steps, call, method, wait_at_most

LEASE_VERSION = 1
NAMESPACE = "task_queue_lease"
LIFETIME = 15.0
"""For how many seconds a lease holds without being renewed."""
_NEWEST = 16
_held_here: set[str] = set()


class Lease:
    """A run's claim on a thread, or a change's. A change shares the thread with nothing else."""

    def __init__(self, saver: Any, thread_id: Any, kind: Literal["run", "change"]) -> None:
        self._saver = saver
        self._kind = kind
        self._config = {"configurable": {"thread_id": str(thread_id), "checkpoint_ns": NAMESPACE}}
        self._checkpoint = empty_checkpoint()
        self._until = 0.0
        self._released = Future[None]()
        self._renewal = Future[None]()
        self._is_stored = self._is_lost = False
        self._renewal.set_result(None)

    def acquire(self) -> Steps[None]:
        """Wait for any change to end. If this is a change itself, raise while a run is going."""
        yield call(_machine)  # its first call reads a file, which must not block an event loop
        while True:
            # A change looks first, so that refusals do not bury the run's lease under their own.
            if self._kind == "run" or not (yield from self._must_wait()):
                self._checkpoint = empty_checkpoint()
                self._is_stored = True
                _held_here.add(self._checkpoint["id"])
                yield from self._store(time.time() + LIFETIME)
                if not (yield from self._must_wait()):
                    break
                yield from self._give_up()
            yield wait_at_most(Future(), random.uniform(0.02, 0.2))
        renewal = Background(self._keep_renewing())
        yield renewal.start()
        self._renewal = renewal.future

    def confirm(self) -> Steps[None]:
        """Raise if the lease ran out, as when the process was suspended, and a change came."""
        if time.time() > self._until:
            yield from self._renew()
        if self._is_lost:
            raise SetupError(
                "The queue was changed from elsewhere while this process was not responding, so "
                "it stops. Resume the thread with graph.invoke(None, config)."
            )

    def release(self) -> Steps[None]:
        """End the lease. If the checkpointer is down, it runs out by itself."""
        self._released.set_result(None)
        _held_here.discard(self._checkpoint["id"])
        with suppress(Exception):
            yield wait_at_most(self._renewal, LIFETIME)
            yield from self._give_up()

    def _give_up(self) -> Steps[None]:
        _held_here.discard(self._checkpoint["id"])
        if self._is_stored:
            self._is_stored = False
            yield from self._store(0)

    def _keep_renewing(self) -> Steps[None]:
        while True:
            yield wait_at_most(self._released, LIFETIME / 5)
            if self._released.done():
                return
            with suppress(Exception):
                yield from self._renew()

    def _renew(self) -> Steps[None]:
        old = self._until
        new = time.time() + LIFETIME
        yield method(self._saver, "put", self._config, self._checkpoint, self._metadata(new), {})
        if time.time() > old:
            later = (yield from self._others()).items()
            own = self._checkpoint["id"]
            self._is_lost |= any(id > own and lease["kind"] == "change" for id, lease in later)
        self._until = new

    def _store(self, until: float) -> Steps[None]:
        yield method(self._saver, "put", self._config, self._checkpoint, self._metadata(until), {})
        self._until = until

    def _metadata(self, until: float) -> dict[str, Any]:
        holder = {"kind": self._kind, "machine": _machine(), "process": os.getpid()}
        lease = {"version": LEASE_VERSION, "until": until, **holder}
        return {"source": "update", "step": -1, "parents": {}, "lease": lease}

    def _must_wait(self) -> Steps[bool]:
        others = yield from self._others()
        kinds = {lease["kind"] for id, lease in others.items() if _is_live(id, lease)}
        if self._kind == "change" and "run" in kinds:
            raise SetupError(
                "This thread is being run, so its queue cannot be changed now. Nothing was "
                "changed. Stop the run or wait for it. A run that died on another machine counts "
                f"for {LIFETIME:.0f} more seconds."
            )
        return "change" in kinds

    def _others(self) -> Steps[dict[str, Any]]:
        def read() -> list[Any]:
            for _ in range(10):
                with suppress(RuntimeError):  # InMemorySaver, while another thread adds to it
                    return list(self._saver.list(self._config, limit=_NEWEST))
            return list(self._saver.list(self._config, limit=_NEWEST))

        async def aread() -> list[Any]:
            return [saved async for saved in self._saver.alist(self._config, limit=_NEWEST)]

        found = {s.checkpoint["id"]: s.metadata.get("lease") for s in (yield Step(read, aread))}
        return {id: lease for id, lease in found.items() if lease and id != self._checkpoint["id"]}


def _is_live(lease_id: str, lease: dict[str, Any]) -> bool:
    if lease["until"] < time.time():
        return False
    refuse_newer("A lease on this thread", lease["version"], LEASE_VERSION)
    if lease["machine"] != _machine() or os.name != "posix":
        return True
    if lease["process"] == os.getpid():
        return lease_id in _held_here
    try:
        os.kill(lease["process"], 0)  # sends nothing
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@cache
def _machine() -> str:
    """A name for the processes that share our process ids. Containers can share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
