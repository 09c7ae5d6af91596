"""Read a report that has not passed: whether the run only waits, and what may be repaired."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._state import as_dict
from ..agent.questions import closing_question
from ..tasks.records import FAILED, TaskRecord
from ..tasks.view import Queue
from ..verify.diff.differ import UNVERIFIED, Difference
from ..verify.report.result import Report
from .turn_tasks import failed_since, queue_in, without_reopened
from .verifier import RunVerifier

_OPEN_TASKS = ("current_task", "tasks_to_process")


def asks_user(state: Any) -> bool:
    """Whether the turn ended on a question. An offer to go on is one only while tasks are open."""
    values = as_dict(state)
    messages = values.get("messages")
    kind = closing_question(messages if isinstance(messages, list) else [])
    return kind == "question" or (kind is not None and _can_go_on(queue_in(values)))


def awaits_answer(state: Any) -> bool:
    """Whether the turn ended on a question, with a task that the answer will go on with."""
    return _can_go_on(queue_in(as_dict(state))) and asks_user(state)


def leaves_nothing_half_done(verifier: RunVerifier, state: Any, start: Mapping[str, Any]) -> bool:
    """Whether all that the turn changed is its done tasks' work, so the next can start anew."""
    if verifier.spec.goal is not None or verifier.spec.rules:
        return False
    return verifier.report(state, start, excused=queue_in(as_dict(state)).open_tasks()).passed


def only_waits(report: Report, verifier: RunVerifier, state: Any, start: Mapping[str, Any]) -> bool:
    """Whether the turn ended on a question, and all that is missing is the open tasks' work."""
    queue = queue_in(as_dict(state))
    if report.passed or not awaits_answer(state):
        return False
    if verifier.spec.goal is None:
        if any(difference.kind != "missing" for difference in report.differences):
            return False
        rest = verifier.report(state, start, excused=queue.open_tasks())
        return not any(d.kind == "missing" and not d.rule for d in rest.differences)
    if _failed_in_turn(queue, start) and not verifier.spec.ignoring(("failed_tasks",)):
        return False
    # An expectation of graph state may speak of the queue's lists, which are not final yet.
    lists = (*_OPEN_TASKS, "done_tasks") if verifier.world is None else ()
    return all(_is_to_come(d) or (d.path and d.path[0] in lists) for d in report.differences)


def to_repair(
    report: Report, verifier: RunVerifier, state: Any, start: Mapping[str, Any]
) -> Report:
    """The part of the report that orders no work for a task that failed or was cancelled."""
    queue = queue_in(as_dict(state))
    ended = [task for task in queue.records if task["status"] in FAILED]
    if callable(verifier.spec.goal):
        ended = [task for task in ended if task["id"] not in start["finished"]]
    if verifier.spec.goal is None:  # someone else may have changed their work since
        ended += [task for task in queue.records if task["id"] in start.get("done_before", ())]
    if not ended:
        return replace(report, differences=list(filter(_can_be_repaired, report.differences)))
    harm = {d.path for d in report.differences if d.kind == "side_effect"}
    rest = verifier.report(state, start, excused=[*ended, *queue.blocked()])

    def is_wanted(difference: Difference) -> bool:
        if difference.path[:1] in (("failed_tasks",), ("resent_tasks",)):
            return False
        if not _can_be_repaired(difference):
            return False
        if difference.kind == "side_effect":
            return difference.path in harm
        # One expectation, or one rule, for the whole run does not say whose work is missing.
        is_of_a_task = verifier.spec.goal is None and not difference.rule
        return is_of_a_task or bool(difference.path and difference.path[0] in _OPEN_TASKS)

    return replace(rest, differences=list(filter(is_wanted, rest.differences)), warnings=[])


def _can_be_repaired(difference: Difference) -> bool:
    return difference.path != UNVERIFIED


def _can_go_on(queue: Queue) -> bool:
    return bool(queue.current or queue.ready())


def _failed_in_turn(queue: Queue, start: Mapping[str, Any]) -> list[TaskRecord]:
    return failed_since(without_reopened(start, queue), queue) if start else queue.having("failed")


def _is_to_come(difference: Difference) -> bool:
    is_past = difference.path[:1] in (("<journal>",), ("resent_tasks",))
    return difference.kind == "missing" and not is_past
