"""Say whose a write is.

Each entry carries a path such as `/run-7/#a1/key/#b2/`. A plain segment is a scope's name. One with
`#` is a recording of a task or a run, and one with `@` is a node, a tool call or an executor's run.
The last ones may name the writer's settings, the transaction, and its approval.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from urllib.parse import quote
from uuid import uuid4

from ..._langgraph.nodes import stored_node
from ...verify.worlds.recording import node_name
from ..counters import Counters

APPROVED = "@approved-"


def segment(name: str) -> str:
    """A name as a part of a path. It is ASCII, and has no `/`, `#`, `@`, quote or space."""
    return f"{quote(name, safe='', errors='surrogatepass')}/"


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True, eq=False)
class Scope:
    """What the running code's writes to one database belong to."""

    path: str
    exclude: frozenset[str]
    token: str = ""
    """The attempt that must still be open for a commit, if any."""
    first_run_under: str = ""
    """If an executor may run the attempt twice, the start of the path of each such run."""
    origin: tuple[str, int] = field(default_factory=_this_process)
    ended: list[bool] = field(default_factory=list)
    """Not empty once a `with journal.scope(…)` block has been left."""
    guards: tuple[Any, ...] = ()
    """A `Guard` for each scope with rules that this one is in, from the outermost."""
    task_changes: Any = None
    """The `changes` of the task that this is in, which a run around it expects too."""
    counters: Counters = field(default_factory=Counters)
    access: Any = None
    """In an atomic attempt, the `Access` to its one transaction."""
    is_plan: bool = False
    """Whether its writes wait for someone's agreement, which then stands for an `Ask`'s."""
    refusal: str = ""
    """Why nothing may be written here, if that is so."""

    by_node: dict[str, "Scope"] = field(default_factory=dict, init=False)

    on_arrival: ClassVar[Callable[[], None]]
    """Called in a process that a scope was sent to."""

    @property
    def fence(self) -> str:
        """The token that the database's fence is given. No attempt has that of a refusal."""
        return "refused" if self.refusal else self.token

    @property
    def is_resumed(self) -> bool:
        """Whether it is in a task or a run, which undoes a node's writes before it runs again."""
        return bool(self.token or self.access)

    def in_running_node(self) -> "Scope":
        """An attempt's writes are kept apart by node, since a resume runs some nodes again."""
        if not (self.is_resumed or self.guards) or not (namespace := stored_node()):
            return self
        if namespace not in self.by_node:
            self.by_node[namespace] = replace(self, path=f"{self.path}@{node_name(namespace)}/")
        return self.by_node[namespace]

    def outside_its_transaction(self, refusal: str) -> "Scope":
        """This scope for a connection that an atomic attempt cannot take in."""
        if refusal not in self.by_node:
            self.by_node[refusal] = replace(self, access=None, guards=(), refusal=refusal)
        return self.by_node[refusal]

    def arrive(self) -> "Scope":
        """This scope for one run of a worker on an executor."""
        if self.origin != _this_process():
            Scope.on_arrival()
        if not self.token:
            return self
        shared = f"{self.path}@{self.token}-"
        return replace(self, path=f"{shared}{uuid4().hex[:12]}/", first_run_under=shared)
