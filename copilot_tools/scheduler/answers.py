"""Store people's approvals and rejections with their tasks, whichever way they come."""

from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.types import StateSnapshot

from .._errors import SetupError
from .._langgraph.interrupts import is_answer_by_id
from .._state import as_dict
from .._text import some
from ..attempts.log import Event, last_event
from ..attempts.plans.decisions import answered, is_waiting
from ..tasks.records import FINISHED, TaskRecord, as_items, is_record
from ..tasks.view import titles
from ..verify.plans.requests import Answer, count_of_requests, read_answers
from .assignments import Assignment


def with_decisions(
    task: TaskRecord, assignment: Assignment, resumes: Mapping[str, Any]
) -> tuple[TaskRecord, Assignment]:
    """The task and its assignment, after those of `resumes` that decide on its open requests.

    A decision on a plan is settled in the log. Any other waits in the assignment for the worker.
    """
    assignment = assignment.copy()
    for question in assignment.get("interrupts", ()) if task["status"] not in FINISHED else ():
        resume = resumes.get(question.id)
        if not (answers := read_answers(resume, count_of_requests(question.value))):
            continue
        if not is_waiting(task):
            assignment["decided"] = assignment.get("decided", {}) | {question.id: resume}
        assignment["interrupts"] = [q for q in assignment["interrupts"] if q is not question]
        for answer in dict.fromkeys(answers):
            task = answered(task, answer)
    return task, assignment


def refuse_late_rejection(resume: Any, state: StateSnapshot) -> None:
    """Raise if a rejection finds no open request, while its resume would apply an approved plan."""
    open_ids = {question.id for question in state.interrupts}
    if is_answer_by_id(resume):
        late = [answer for name, answer in resume.items() if name not in open_ids]
    else:
        late = [] if open_ids else [resume]
    if not any(answer.type == "reject" for each in late for answer in read_answers(each, 1) or ()):
        return
    records = (task for values in _values_in(state) for task in as_items(values.get("tasks")))
    if approved := [t for t in records if is_record(t) and last_event(t) == Event.APPROVED]:
        raise SetupError(
            f"This rejection is for a request that has been answered, and {some(titles(approved))} "
            "would now be applied. Nothing was changed. QueueControl.cancel stops a task."
        )


def _values_in(state: StateSnapshot) -> Iterator[Mapping[str, Any]]:
    """The state's own values, and those of the subgraphs that it is in the middle of."""
    yield as_dict(state.values)
    for task in state.tasks:
        if isinstance(task.state, StateSnapshot):
            yield from _values_in(task.state)


def resumes_for(assignment: Assignment, answer: Answer) -> dict[str, Any]:
    """What gives this answer to each of the assignment's open requests, by interrupt."""
    decision = {"type": answer.type} | ({"message": answer.message} if answer.message else {})
    return {
        question.id: {"decisions": [decision] * count, "by": answer.by}
        for question in assignment.get("interrupts", ())
        if (count := count_of_requests(question.value))
    }
