"""What several tasks ask of a world together."""

from collections.abc import Iterable
from typing import Any

from ..verify.calls import as_additions, without_calls
from ..verify.expect.encoding import decode
from ..verify.rules.files import from_data
from ..verify.rules.kinds import Allow, Ask
from .records import TaskRecord, digest


def changes_of(tasks: Iterable[TaskRecord]) -> list[Any]:
    """What those tasks that have `changes` ask of the world."""
    return [without_calls(decode(task["changes"])) for task in tasks if "changes" in task]


def changes_and_calls_of(tasks: Iterable[TaskRecord]) -> list[Any]:
    """The same, with the calls of effects that they expect."""
    return [as_additions(decode(task["changes"])) for task in tasks if "changes" in task]


def allowances_of(tasks: Iterable[TaskRecord]) -> list[Allow]:
    """What the tasks' own rules allow. Their checks have seen to the approvals."""
    stored = {digest(rule): rule for task in tasks for rule in task.get("rules", ())}
    rules = (rule for rule in from_data(stored.values()) if isinstance(rule, Allow | Ask))
    return [Allow(rule.pattern, ops=rule.ops, to=rule.to) for rule in rules]
