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
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import empty_checkpoint

from .._errors import SetupError, refuse_newer
from .._langgraph.checkpoints import list_checkpoints
from .._steps import Background, Steps, call, method, wait_at_most

LEASE_VERSION = 1
NAMESPACE = "task_queue_lease"
LIFETIME = 15.0
"""For how many seconds a lease holds without being renewed."""
_NEWEST = 16
_IN_USE = {
    "run": (
        "This thread is being run already, and a second run would repeat its work. Wait for the "
        "first to end, or stop it."
    ),
    "change": (
        "This thread is being run, so its queue cannot be changed now. Nothing was changed. Stop "
        "the run or wait for it. A run that died on another machine counts for "
        "{seconds:.0f} more seconds."
    ),
}
_TIME_TO_CLOSE = 0.25
"""How long a run waits for one in this process, whose stream may just have been left."""
_held_here: dict[str, "Place | None"] = {}


class Place(NamedTuple):
    """Where in a graph of the user's one of ours is running."""

    step: str
    """The id of the outermost graph's checkpoint."""
    namespace: str
    node_run: object

    def is_beside(self, other: "Place | None") -> bool:
        """Whether the two are parts of one run, as the branches of a fan-out are."""
        if other is None or other.step != self.step:
            return False
        return other.namespace != self.namespace or other.node_run is self.node_run


class Lease:
    """A run's claim on a thread, or a change's. Only one of them holds it at a time."""

    def __init__(
        self, saver: Any, thread_id: Any, kind: Literal["run", "change"], place: Place | None = None
    ) -> None:
        self._place = place
        self._saver = saver
        self._kind = kind
        self._config: RunnableConfig = {
            "configurable": {"thread_id": str(thread_id), "checkpoint_ns": NAMESPACE}
        }
        self._checkpoint = empty_checkpoint()
        self._until = 0.0
        self._released = Future[None]()
        self._renewal = Future[None]()
        self._is_stored = self._is_lost = False
        self._renewal.set_result(None)

    def acquire(self) -> Steps[None]:
        """Wait for any change to end, and raise while a run is going."""
        yield call(_machine)  # its first call reads a file, which must not block an event loop
        while True:
            # It looks first, so that refusals do not bury the run's lease under their own.
            yield from self._wait_until_free()
            self._checkpoint = empty_checkpoint()
            self._is_stored = True
            _held_here[self._checkpoint["id"]] = self._place
            yield from self._store(time.time() + LIFETIME)
            if not (yield from self._live_others()):
                break
            yield from self._give_up()
            yield wait_at_most(Future(), random.uniform(0.02, 0.2))
        renewal = Background(self._keep_renewing())
        yield renewal.start()
        self._renewal = renewal.future

    def _wait_until_free(self) -> Steps[None]:
        began = time.monotonic()
        first_seen: dict[str, float] = {}
        while others := (yield from self._live_others()):
            for lease_id, lease in others.items():
                was_renewed = first_seen.setdefault(lease_id, lease["until"]) != lease["until"]
                waited = time.monotonic() - began
                if lease["kind"] == "run" and (was_renewed or waited >= self._patience_with(lease)):
                    raise SetupError(_IN_USE[self._kind].format(seconds=LIFETIME))
            yield wait_at_most(Future(), random.uniform(0.02, 0.2))

    def _patience_with(self, run: dict[str, Any]) -> float:
        """How long to wait for a run's lease to end. A run on another machine may have died."""
        if self._kind == "change":
            return 0
        if run["machine"] != _machine() or os.name != "posix":
            return 2 * LIFETIME if run["until"] < time.time() + 2 * LIFETIME else 0
        return _TIME_TO_CLOSE

    def confirm(self) -> Steps[None]:
        """Raise if the lease ran out, as when the process was suspended, and another came."""
        if time.time() > self._until:
            yield from self._renew()
        if self._is_lost:
            raise SetupError(
                "The thread was run or changed from elsewhere while this process was not "
                "responding, so it stops. Resume the thread with graph.invoke(None, config)."
            )

    def release(self) -> Steps[None]:
        """End the lease. If the checkpointer is down, it runs out by itself."""
        self._released.set_result(None)
        _held_here.pop(self._checkpoint["id"], None)
        with suppress(Exception):
            yield wait_at_most(self._renewal, LIFETIME)
            yield from self._give_up()

    def _give_up(self) -> Steps[None]:
        _held_here.pop(self._checkpoint["id"], None)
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
        until = 0.0 if self._is_lost else time.time() + LIFETIME
        yield method(self._saver, "put", self._config, self._checkpoint, self._metadata(until), {})
        if time.time() > self._until:
            others = yield from self._others()
            self._is_lost |= any(lease_id > self._checkpoint["id"] for lease_id in others)
        self._until = until

    def _store(self, until: float) -> Steps[None]:
        yield method(self._saver, "put", self._config, self._checkpoint, self._metadata(until), {})
        self._until = until

    def _metadata(self, until: float) -> dict[str, Any]:
        holder = {"kind": self._kind, "machine": _machine(), "process": os.getpid()}
        lease = {"version": LEASE_VERSION, "until": until, **holder}
        return {"source": "update", "step": -1, "parents": {}, "lease": lease}

    def _live_others(self) -> Steps[dict[str, Any]]:
        others = yield from self._others()
        return {lease_id: lease for lease_id, lease in others.items() if _is_live(lease_id, lease)}

    def _others(self) -> Steps[dict[str, Any]]:
        """The latest leases, apart from those of this holder's own run."""
        found = {}
        for saved in (yield list_checkpoints(self._saver, self._config, limit=_NEWEST)):
            lease_id = saved.checkpoint["id"]
            is_beside = self._place and self._place.is_beside(_held_here.get(lease_id))
            if "lease" in saved.metadata and lease_id != self._checkpoint["id"] and not is_beside:
                found[lease_id] = saved.metadata["lease"]
        return found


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
    with suppress(OSError):  # a process that has died is listed until its parent asks after it
        return "\nState:\tZ" not in Path(f"/proc/{lease['process']}/status").read_text()
    return True


@cache
def _machine() -> str:
    """A name for the processes that share our process ids. Containers can share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
