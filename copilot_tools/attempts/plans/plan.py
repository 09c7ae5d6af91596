"""What an attempt would change, and what its task's record keeps of that while it waits."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._effects import EFFECTS
from ..._errors import refuse_newer
from ...tasks.records import HeldCall, StoredPlan, TaskRecord
from ...verify.diff.values import ABSENT
from ...verify.plans.clocks import Period
from ...verify.plans.requests import PlannedChange, RecordChange, for_people
from ...verify.plans.signatures import Item, Signature, Signer
from ...verify.report.redaction import Redactor
from ...verify.spec import Spec
from ...verify.worlds.recording import PlannedRows, Recording
from ..effects.approval import to_ask
from ..effects.calls import opened_calls

PLAN_VERSION = 1


class Plan(NamedTuple):
    """An attempt's rows, and then its calls. The signature has an item for each change."""

    changes: list[PlannedChange]
    signature: Signature
    generated: Mapping[str, Sequence[str]]
    """The columns of each table that the database has filled with new keys."""
    is_asked: bool
    """Whether an `Ask` covers some of it."""
    unshown: Sequence[str]
    """What else it does, of which there are no row images, in sentences."""


class PlanReader(NamedTuple):
    """Reads the plan of one attempt, whose transaction must be open."""

    spec: Spec
    recording: Recording | None
    redactor: Redactor
    began: float

    def read(self, task: TaskRecord, generated: Mapping[str, Sequence[str]] | None = None) -> Plan:
        """`generated` is given for rows that have been written again from an earlier plan."""
        recording = self.recording
        began = min(self.began, recording.began) if recording else self.began
        period = Period(began, time.time())
        signer = Signer(period, lambda path: bool(self.spec.hides(path)))
        rows = recording.planned_rows(signer, generated) if recording else PlannedRows()
        held = task.get("held", [])
        calls = _as_changes(held)
        items = [*rows.items, *(_sign_call(call, signer) for call in calls)]
        changes = for_people([*rows.changes, *calls], self.redactor)
        is_asked = rows.is_asked or bool(to_ask(held, task["idempotency_key"]))
        signature = Signature(items, period, len(calls))
        return Plan(changes, signature, rows.generated, is_asked, rows.unshown)


def _as_changes(calls: Sequence[HeldCall]) -> list[RecordChange]:
    numbers = Counter[str]()
    changes = []
    for name, args in opened_calls(calls):
        changes.append(RecordChange((EFFECTS, name, numbers[name]), ABSENT, args))
        numbers[name] += 1
    return changes


def _sign_call(call: RecordChange, signer: Signer) -> Item:
    if signer.is_ignored(call.path):
        return Item()
    kept = [name for name in call.after if not signer.is_ignored((*call.path, name))]
    return signer.sign(call.path, {name: (ABSENT, call.after[name]) for name in kept})


def proposal_of(task: TaskRecord) -> StoredPlan:
    refuse_newer("A plan", task["proposal"]["version"], PLAN_VERSION)
    return task["proposal"]
