"""The calls of work that was accepted, and what has become of each.

An outbox is a list of writes that only grows. The first holds the calls, and each holds events.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from ..._errors import refuse_newer
from ..._steps import Step, Steps
from ..._text import shorten
from ...tasks.records import EffectRecord, HeldCall, TaskRecord, digest
from .calls import Status, record_of

OUTBOX_VERSION = 1
NEEDS_A_PERSON = "A call may have gone out."
BROKE_OFF = "The run broke off while it was being sent."

Write: TypeAlias = dict[str, Any]
Happening: TypeAlias = Literal["sending", "sent", "failed", "unknown"]
"""`sending` is stored before each request. `failed` says that this one is known to have done
nothing, and `unknown` that it may have arrived."""


class Progress(NamedTuple):
    """How far one call has got."""

    status: Status = "held"
    result: Any = None
    may_have_arrived: bool = False
    """Whether it may have, in a try that no person has overruled since."""
    deaths: int = 0
    """How many of those tries the process did not live through."""


class Outbox:
    """That of one task, or of one turn of a verified graph."""

    def __init__(self, writes: Sequence[Write], append: Callable[[Write], Step] | None) -> None:
        """`append` stores a write. With neither a checkpointer nor a journal there is none."""
        first = writes[0]
        refuse_newer("An outbox", first["version"], OUTBOX_VERSION)
        self.key: str = first["key"]
        self.calls: list[HeldCall] = first["calls"]
        self.work: dict[str, Any] = first["work"]
        """What is needed to finish the task or the turn, once the calls are sent."""
        self.is_finished = bool(writes[-1].get("finished"))
        self._append = append
        self._events: dict[int, list[dict[str, Any]]] = {}
        for event in (event for write in writes for event in write["events"]):
            self._events.setdefault(event["call"], []).append(event)
        self._unstored: Write = {"events": []}

    @classmethod
    def new(
        cls,
        key: str,
        calls: Sequence[HeldCall],
        work: dict[str, Any],
        append: Callable[[Write], Step] | None,
    ) -> Self:
        """An outbox that is stored together with the start of its first call."""
        first = {"version": OUTBOX_VERSION, "key": key, "calls": list(calls), "work": work}
        outbox = cls([first | {"events": []}], append)
        outbox._unstored |= first
        return outbox

    @classmethod
    def latest(cls, writes: Sequence[Write], append: Callable[[Write], Step]) -> Self | None:
        """The outbox that these writes end with, if any. A fork may have begun another."""
        starts = [index for index, write in enumerate(writes) if "version" in write]
        return cls(writes[starts[-1] :], append) if starts else None

    @property
    def to_send(self) -> list[int]:
        """The numbers of its own calls. The others are sent by the work around, or inside."""
        return [n for n, call in enumerate(self.calls) if call["sender"] == self.key]

    def key_of(self, number: int) -> str:
        """A call's `effect_key`. It is the same if the task makes the same call in a fork."""
        same = [(call["name"], call["args"]) for call in self.calls[: number + 1]]
        parts = [self.key, *same[-1], same.count(same[-1])]
        return digest(*parts) + digest(*reversed(parts))

    def note(self, number: int, happening: Happening, retry: int, result: Any = None) -> None:
        """Add an event, for the next write. `retry` counts a person's retries of the task."""
        event = {"call": number, "status": happening, "retry": retry, "result": result}
        self._events.setdefault(number, []).append(event)
        self._unstored["events"].append(event)

    def note_arrivals(self, numbers: Iterable[int], task: TaskRecord) -> None:
        """Count as sent those of these calls that a person has marked so in their task's record."""
        for number, listed in zip(numbers, task.get("effects", ()), strict=False):
            if listed["status"] == "sent" and self.progress(number).status == "unknown":
                self.note(number, "sent", task.get("retries", 0))

    def store(self, *, is_last: bool = False) -> Steps[None]:
        if self._append and (self._unstored["events"] or is_last != self.is_finished):
            yield self._append(self._unstored | {"finished": is_last})
        self._unstored = {"events": []}
        self.is_finished = is_last

    def progress(self, number: int, retry: int = 0) -> Progress:
        events = self._events.get(number, [])
        if not events:
            return Progress()
        if events[-1]["status"] == "sent":
            return Progress("sent", events[-1]["result"])
        answers = [*(event["status"] for event in events[1:]), "sending"]
        unclear = [
            (event["retry"], answer)
            for event, answer in zip(events, answers, strict=True)
            if event["status"] == "sending" and answer != "failed"
        ]
        recent = [answer for made_in, answer in unclear if made_in >= retry]
        result = BROKE_OFF if events[-1]["status"] == "sending" else events[-1]["result"]
        status: Status = "unknown" if unclear else "failed"
        return Progress(status, result, bool(recent), recent.count("sending"))

    def record(self, number: int) -> EffectRecord:
        progress = self.progress(number)
        return record_of(self.calls[number], progress.status, progress.result)

    def records(self) -> list[EffectRecord]:
        return list(map(self.record, range(len(self.calls))))

    def first_unsent(self) -> int | None:
        return next((n for n in self.to_send if self.progress(n).status != "sent"), None)

    def why_unsent(self) -> str | None:
        """Which call has stopped the sending and why, in words for a person, if one has."""
        if (number := self.first_unsent()) is None:
            return None
        status, cause, *_ = self.progress(number)
        cause = shorten(" ".join(str(cause).split()), 500).removesuffix(".")
        name = self.calls[number]["name"]
        which = f"The call of {name} ({number + 1} of {len(self.calls)})"
        lines = {
            "unknown": [f"{which} may or may not have gone out ({cause})."],
            "failed": [f"{which} was not sent ({cause})."],
            "held": [f"{which} was not sent."],
        }[status]
        if later := [self.calls[n]["name"] for n in self.to_send if n > number]:
            lines.append(f"The calls after it were not sent: {', '.join(later[:10])}.")
        return "\n".join(lines)
