"""A task's attempt log, and the one function that says from it whether a worker may run again.

The log is a list of entries in the task's record, and is only ever added to. Nothing here does I/O.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from itertools import takewhile
from math import inf
from typing import Any, Self, TypeAlias

from .._text import plural, some
from ..tasks.records import TaskRecord, revised

Entry: TypeAlias = dict[str, Any]


class Event(StrEnum):
    """What an entry says has happened."""

    # The worker was started, or was told to go on. It says `atomic` if that was in a transaction.
    BEGAN = "began"
    # Code that is not known to be repeatable is about to run. It has an `id` and a `name`, and in a
    # graph the `node` that runs it.
    CALLED = "called"
    # The call with this `id` has turned out to have done nothing, beyond the other calls listed.
    CLEARED = "cleared"
    # The worker stopped of its own accord, as with `interrupt()`.
    PAUSED = "paused"
    # An error stopped the worker, and left its attempt open.
    BROKE = "broke"
    # The worker has ended as `detail` says, and its check has yet to run, or has `raised`.
    UNCHECKED = "unchecked"
    # Its work has passed and is set aside, and its plan waits for a person.
    PLANNED = "planned"
    # A person has approved that plan.
    APPROVED = "approved"
    # A person has rejected it, as `detail` says.
    REJECTED = "rejected"
    # Its work has passed, and its calls of effects are stored. The worker never runs again.
    ACCEPTED = "accepted"
    # The attempt is over.
    ENDED = "ended"
    # It left something that no other attempt can put right. `detail` says what.
    STUCK = "stuck"
    # A person asked for the task to be run again, whatever it has done.
    RETRIED = "retried"
    # It was done, and then the verified turn that held its calls of effects dropped them.
    DROPPED = "dropped"
    # A person has taken back the rows of its accepted work.
    UNDONE = "undone"


AT_REST = (
    Event.ENDED,
    Event.RETRIED,
    Event.UNCHECKED,
    Event.PLANNED,
    Event.APPROVED,
    Event.REJECTED,
    Event.DROPPED,
)
"""After these, no worker is in the middle of the task."""
NOT_REPEATABLE = (
    "A dry run or a second opinion runs the tools for real, so it refuses {}. Make what reaches "
    "outside an `effect`. If the rest only reads, or writes to the journal, say so with "
    "`repeatable=`."
)


class Action(Enum):
    """What happens next to a task that is open."""

    START = auto()  # the worker starts from its top
    GO_ON = auto()  # the worker goes on from where it stopped
    CHECK = auto()  # only the check runs
    WAIT = auto()  # nothing runs until a person has decided on its plan
    APPLY = auto()  # its plan is written and checked, and no worker runs
    REJECT = auto()  # its plan is dropped
    SEND = auto()  # only the calls of effects that are left are sent
    FAIL = auto()  # nothing runs


@dataclass(frozen=True)
class Decision:
    """An action, and why it is the right one."""

    action: Action
    reason: str


_HARMLESS = Decision(Action.START, "Nothing has run that could do harm a second time.")


@dataclass(frozen=True)
class Repeatable:
    """The user's word for which code does no harm if it runs again."""

    everything: bool = False
    names: frozenset[str] = frozenset()
    is_required: bool = False
    """Whether no other code may run at all."""

    @classmethod
    def of(cls, given: Any) -> Self:
        """Read the argument `repeatable`."""
        if isinstance(given, bool):
            return cls(everything=given)
        if isinstance(given, list | tuple | set | frozenset):
            return cls(names=frozenset(map(_name_of, given)))
        raise TypeError(f"repeatable is True, False or a list of tools or names, not {given!r}.")

    def covers(self, name: str) -> bool:
        return self.everything or name in self.names


def _name_of(tool: Any) -> str:
    name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
    if not isinstance(name, str):
        raise TypeError(f"repeatable lists tools or their names, and {tool!r} is neither.")
    return name


def entry(event: Event, **facts: Any) -> Entry:
    return {"event": event.value, **facts}


def logged(task: TaskRecord, *entries: Entry) -> TaskRecord:
    """The task's next revision, with these entries at the end of its log."""
    return revised(task, log=[*task.get("log", ()), *entries])


def was_accepted(task: TaskRecord) -> bool:
    return _has_accepted_work(task.get("log", ()))


def _has_accepted_work(log: Sequence[Entry]) -> bool:
    return bool(_having(_until(reversed(log), Event.UNDONE), Event.ACCEPTED))


def has_lost_calls(task: TaskRecord) -> bool:
    """Whether the last work of the task that stands is without the calls that it made."""
    since = _until(reversed(task.get("log", [])), Event.ACCEPTED, Event.UNDONE)
    return bool(_having(since, Event.DROPPED))


def last_event(task: TaskRecord) -> str:
    return str(task["log"][-1]["event"]) if task.get("log") else Event.ENDED


def decide(
    log: Sequence[Entry],
    repeatable: Repeatable,
    *,
    unfinished: Collection[str] | None = None,
    max_deaths: float = inf,
) -> Decision:
    """Say what may be done next for a task. Whatever its log does not show counts against it.

    Args:
        unfinished: If the worker is a graph with a checkpoint, the nodes that it would run again.
        max_deaths: How many processes in a row may die while the task is under way.
    """
    if not log and unfinished is None:
        return _HARMLESS
    newest_first = list(_until(reversed(log), Event.RETRIED))
    last = newest_first[0]["event"] if newest_first else None
    if last == Event.UNCHECKED:
        return Decision(Action.CHECK, "Its worker has ended, and only its check is left.")
    if last == Event.PLANNED:
        return Decision(Action.WAIT, "Its plan waits for a person.")
    if last == Event.APPROVED:
        return Decision(Action.APPLY, "Its plan was approved.")
    if last == Event.REJECTED:
        return Decision(Action.REJECT, newest_first[0]["detail"])
    if stuck := _having(newest_first, Event.STUCK):
        return Decision(Action.FAIL, f"It was not tried again. {stuck[0]['detail']}")
    if _has_accepted_work(log):
        return Decision(Action.SEND, "Its work was accepted, and only its calls are left.")
    if last == Event.PAUSED:
        return Decision(Action.GO_ON, "Its worker had paused.")
    never_ended = _until(newest_first, Event.PAUSED, Event.BROKE, Event.ENDED)
    if (deaths := len(_having(never_ended, Event.BEGAN))) >= max_deaths:
        return Decision(Action.FAIL, f"It was not tried again, after {plural(deaths, 'such run')}.")
    cleared = {cleared["id"] for cleared in _having(newest_first, Event.CLEARED)}
    calls = [
        call
        for call in _having(reversed(newest_first), Event.CALLED)
        if call["id"] not in cleared and not repeatable.covers(call["name"])
    ]
    if unfinished is not None and not any(_runs_again(call, unfinished) for call in calls):
        return Decision(Action.GO_ON, "Its worker's checkpoint holds all that must not run twice.")
    if not calls:
        return _HARMLESS
    names = some(list(dict.fromkeys(call["name"] for call in calls)))
    return Decision(
        Action.FAIL,
        f"It was not tried again, because that could repeat its work: it ran {names}. "
        "If running that again does no harm, say so with `repeatable=`.",
    )


def _until(entries: Iterable[Entry], *events: Event) -> Iterable[Entry]:
    return takewhile(lambda entry: entry["event"] not in events, entries)


def _having(entries: Iterable[Entry], event: Event) -> Sequence[Entry]:
    return [entry for entry in entries if entry["event"] == event]


def _runs_again(call: Entry, unfinished: Collection[str]) -> bool:
    if "node" not in call:  # it is the worker as a whole
        return bool(unfinished)
    return any(node in unfinished for node in call["node"].split("|"))
