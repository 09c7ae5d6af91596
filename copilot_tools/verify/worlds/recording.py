"""Watch a world that records who wrote what, and can undo it. The journal is one."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from math import inf
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ..diff.paths import Path
from ..plans.requests import RecordChange
from ..plans.signatures import Item, Signer
from ..spec import Spec
from .base import World

State: TypeAlias = Literal[
    "open", "paused", "closed", "failing", "sending", "done", "undone", "stuck"
]
"""Only an open recording can commit. A failing one waits for its undo. A stuck one gave up. One
that is sending is done, apart from the calls in its outbox."""


class AttemptLost(Exception):
    """An atomic attempt's transaction has ended before its time, and all of its writes are gone.

    It is no database error, so that a tool or an agent which handles those does not go on.
    """

    def __init__(self, cause: str, retry: Literal["counted", "free", "never"] = "counted") -> None:
        super().__init__(cause)
        self.retry = retry
        """It is free if another transaction was in the way, which is no fault of this one."""


class Doubt(NamedTuple):
    """A reason not to believe what was observed at `path`."""

    path: Path
    reason: str
    other_task: str | None = None
    """The idempotency key of a task whose unchecked write is in the way, if that is the cause."""


class Observation(NamedTuple):
    """A world before and after some work."""

    before: Any
    after: Any
    doubts: Sequence[Doubt] = ()
    unread: Sequence[Path] = ()
    """Examples of the paths that exist, where the two states hold only a part of the world."""
    approved: Collection[Path] | None = None
    """From a journal: the rows, and the tables with no key, whose change a person approved."""


class Refusal(NamedTuple):
    """A transaction that was held back: by a rule, a person, a question or another transaction."""

    kind: Literal["refusal", "rejection", "question", "conflict"]
    text: str
    is_last: bool
    """Whether nothing was committed after it."""


class Mode(Enum):
    """How a new recording's writes take effect."""

    CONVERSATION = auto()  # each commits as it is made, in a run or in the middleware's task
    UNDONE = auto()  # the same, in a worker's attempt
    ATOMIC = auto()  # they wait in one transaction
    PLAN = auto()  # the same, and that commits only once someone has agreed to it
    SECOND_OPINION = auto()  # the same, and that never commits

    @property
    def is_plan(self) -> bool:
        return self in (Mode.PLAN, Mode.SECOND_OPINION)


class PlannedRows(NamedTuple):
    """What an open transaction would change. There is an item for each change."""

    changes: Sequence[RecordChange] = ()
    items: Sequence[Item] = ()
    generated: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The columns of each table that the database has filled with new keys."""
    is_asked: bool = False
    """Whether an `Ask` covers some of it."""
    unshown: Sequence[str] = ()
    """What else it does, of which there are no row images, in sentences."""


class Work(NamedTuple):
    """What a recording is of."""

    kind: str
    """`run`, `task` or `task without a thread`."""
    content: str = ""
    """A digest of what is to be done."""
    origin: str = ""
    """What a task has in common with the same task in another job with the same thread id."""
    mode: Mode = Mode.CONVERSATION


class Writer(Protocol):
    """Says whose the writes to one world are. It is plain data, and can be pickled."""

    def arrive(self) -> "Writer":
        """Get ready to write from an executor, which may be another process."""


writers: ContextVar[Mapping[str, Writer]] = ContextVar("writers", default=MappingProxyType({}))
"""Whose writes the running code makes, by the id of each world that records them."""


waits_for_attempts: ContextVar[bool] = ContextVar("waits_for_attempts", default=False)
"""Whether the running code's writes queue behind atomic attempts, and so do not time out."""


@contextmanager
def writing_as(more: Mapping[str, Writer]) -> Iterator[None]:
    """Attribute the writes of this block, and of the threads that LangChain starts in it."""
    token = writers.set({**writers.get(), **more})
    try:
        yield
    finally:
        writers.reset(token)


def node_name(namespace: str) -> str:
    """A short name for one run of a graph's node, which a resume keeps."""
    return f"node-{hashlib.blake2b(namespace.encode(), digest_size=8).hexdigest()}"


class Recording(ABC):
    """The writes of one attempt at a task, or of one run. It outlives the process."""

    earlier: State | Literal["lost"] | None = None
    """The state in which an earlier run left these writes, if this one has taken them over. They
    are lost if they were in a transaction when that run died."""
    result: str | None = None
    output: Any = None
    """With `result`, what the earlier run gave to `keep`."""
    is_inherited = False
    """Whether the earlier run finished them, and they are no part of the run around this code."""
    is_from_another_job = False
    """Whether they are those of the same task in a job that broke off, and have its `name`."""
    name: str
    began: float = inf
    """When its attempt began, in seconds since 1970, once `RecordingWorld._begin` has said."""

    @property
    def is_atomic(self) -> bool:
        """Whether its writes wait in one transaction until `keep`."""
        return False

    @property
    def has_set_aside(self) -> bool:
        """Whether `suspend` has rolled back rows that must be written again."""
        return False

    @property
    def has_conflicted(self) -> bool:
        """Whether another transaction has made one of its own fail."""
        return False

    def is_waiting(self) -> bool:
        """From any thread: whether its worker is waiting for another attempt."""
        return False

    def checking(self, spec: Spec) -> Mapping[str, Writer]:
        """What a check needs in order to see the writes. Give the result to `writing_as`."""
        return {}

    def require_intact(self) -> None:  # noqa: B027
        """Raise `AttemptLost` if the writes are gone, or cannot be made again after a pause."""

    def suspend(self) -> None:  # noqa: B027
        """Free its locks, and store all that a later run needs in order to go on.

        It raises `AttemptLost` if no later run can.
        """

    def planned_rows(
        self, signer: Signer, generated: Mapping[str, Sequence[str]] | None
    ) -> PlannedRows:
        """What its transaction would change. Rows that were written again need `generated`."""
        raise AttemptLost("Its writes are not in a transaction.")

    def expect_rows_unchanged(self, spec: Spec) -> None:  # noqa: B027
        """Lose the rows that are set aside if any value in them has moved, written or not.

        Counters, and what the spec ignores, may move.
        """

    def require_rows_unchanged(self, spec: Spec) -> None:  # noqa: B027
        """Raise `AttemptLost` if such a value has moved by now. It writes and locks nothing."""

    def put_first(self, node: str | None) -> None:  # noqa: B027
        """Let this node's writes, or now none, come before the rows that were set aside."""

    def undo_node(self, node: str) -> str | None:
        """As `undo`, for the writes of the node with this `node_name`."""
        return self.part(node).undo()

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """What `RecordingWorld._resume` needs, as JSON data with no value of the world in it."""

    @abstractmethod
    def open(self, spec: Spec) -> Mapping[str, Writer]:
        """Allow the commits that keep to the spec's rules, as part of the run around this code.

        Give the result to `writing_as`.
        """

    @abstractmethod
    def reopen(self) -> None:
        """Let a run that has ended be opened again, with all that it has written."""

    @abstractmethod
    def refusals(self, spec: Spec) -> list[Refusal]:
        """What the spec's rules, or those around this code, have held back. Oldest first."""

    @abstractmethod
    def close(self, *, paused: bool = False) -> None:
        """Allow no further commit, from any thread or process."""

    @abstractmethod
    def observe(self, spec: Spec, goals: Sequence[Any]) -> Observation:
        """What these writes changed, and how all else that `goals` name is now."""

    @abstractmethod
    def has_writes(self) -> bool:
        """Whether what was committed, and has not been undone, comes to any change."""

    @abstractmethod
    def keep(self, result: str | None = None, output: Any = None, outbox: Any = None) -> None:
        """Record that the writes are final, and with that the first write to its outbox."""

    @abstractmethod
    def outbox(self) -> list[dict[str, Any]]:
        """The writes to the outbox, which holds the calls of effects that go with these rows."""

    @abstractmethod
    def add_to_outbox(self, write: dict[str, Any]) -> None:
        """Add a write. If it says `finished`, no other job will take the sending over."""

    @abstractmethod
    def undo(self, spare: Collection[str] = ()) -> str | None:
        """Undo all of the writes. If that cannot be done, change nothing and give the reason.

        Those of the tasks inside it whose keys are in `spare` stay.
        """

    @abstractmethod
    def restart(self, spec: Spec, goals: Sequence[Any]) -> None:
        """Begin anew after `undo`."""

    @abstractmethod
    def part(self, name: str) -> "Recording":
        """The writes of one tool call, or those of the node with this `node_name`."""

    @abstractmethod
    def nodes_that_wrote(self) -> set[str]:
        """The `node_name` of each node with writes here, apart from those of tasks inside."""

    @abstractmethod
    def release(self) -> None:
        """Say that this process has stopped working on it, although it is not settled."""


class RecordingWorld(World):
    """A world that is watched by a `Recording`, in place of snapshots."""

    @abstractmethod
    def _begin(
        self, name: str, token: str, spec: Spec, goals: Sequence[Any], work: Work
    ) -> Recording:
        """Begin to record, or take over what an earlier run recorded for the same work.

        `token` names this attempt. Beginning again with the same token, before any write, is safe.
        """

    @abstractmethod
    def _resume(self, saved: Mapping[str, Any]) -> Recording:
        """Go on with a recording from its `save`."""

    @abstractmethod
    def _refusing_writes(self, reason: str) -> AbstractContextManager[None]:
        """Let a block read, and refuse its writes with this reason."""

    @abstractmethod
    def _undo_tasks(self, keys: Mapping[str, str]) -> None:
        """Undo these done tasks, by key and title, all or none. It raises if that cannot be."""

    def _check_concurrency(self, concurrency: int) -> None:
        """Raise if that many tasks cannot write at once."""

    def _writers_block_each_other(self) -> bool:
        """Whether each attempt that writes holds one lock, for which others must block."""
        return False

    def _refuse_checkpoints_inside(self, thread_id: str) -> None:
        """Raise if this thread's checkpoints would have to wait for an attempt's lock."""
