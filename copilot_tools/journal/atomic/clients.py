"""A tool's connection and its statements, as an atomic attempt sees them."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..capture.scopes import Scope
from ..capture.statements import Statement
from ..postgres.settings import changed_by


class Request(NamedTuple):
    """One statement. `run` makes it on the attempt's own DB-API connection."""

    sql: str
    parameters: Any
    statement: Statement
    run: Callable[[Any], None]

    @property
    def only_reads(self) -> bool:
        """Whether it seems to. A function that it calls may write all the same."""
        return not (self.statement.may_write or self.statement.takes_locks)


class Caller(NamedTuple):
    """Who is making a call. Code that waited for its own earlier call would wait for ever."""

    thread: int
    task: object
    blocked_loop: asyncio.AbstractEventLoop | None
    """The event loop that stands still during the call, as a sync engine makes it."""

    @classmethod
    def here(cls, *, is_async: bool) -> "Caller":
        loop = asyncio._get_running_loop()
        if is_async and loop:
            return cls(threading.get_ident(), asyncio.current_task(), None)
        return cls(threading.get_ident(), None, loop)


@dataclass(eq=False)
class Client:
    """One connection of a tool."""

    capture: Any
    """The `Capture` of its engine."""
    isolation_level: str | None = None
    is_read_only: bool = False
    caller: Caller | None = None
    last_used: float = 0.0
    scope: Scope | None = None
    """Where its open transaction has run."""
    has_begun: bool = False
    """Whether that transaction was opened by a BEGIN of its own."""
    has_written: bool = False
    settings: list[Request] = field(default_factory=list)
    """That transaction's `SET`s, which are made again if another client has had a turn."""
    session_settings: dict[tuple[str, ...], Request] = field(default_factory=dict)
    """The committed `SET`s that outlast a transaction, by the names that they set."""
    targets: set[str] = field(default_factory=set)
    """The tables that its transaction has written to."""
    lost_writes: bool = False
    """Whether that transaction was rolled back for it, so that it must not seem to commit."""

    @property
    def all_settings(self) -> list[Request]:
        return [*self.session_settings.values(), *self.settings]

    def keep_session_settings(self) -> None:
        for request in self.settings:
            changed = changed_by(request.sql, request.parameters)
            if not all(changed.values()):
                self.session_settings.pop(tuple(changed), None)
                self.session_settings[tuple(changed)] = request

    def end_transaction(self) -> None:
        self.targets = set()
        self.scope = None
        self.has_begun = False
        self.has_written = False
        self.settings = []
        self.lost_writes = False
