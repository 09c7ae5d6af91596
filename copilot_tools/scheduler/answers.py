"""Store people's approvals and rejections with their tasks, whichever way they come."""

from collections.abc import Mapping
from typing import Any

from ..attempts.plans.decisions import answered, is_waiting
from ..tasks.records import FINISHED, TaskRecord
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


def resumes_for(assignment: Assignment, answer: Answer) -> dict[str, Any]:
    """What gives this answer to each of the assignment's open requests, by interrupt."""
    decision = {"type": answer.type} | ({"message": answer.message} if answer.message else {})
    return {
        question.id: {"decisions": [decision] * count, "by": answer.by}
        for question in assignment.get("interrupts", ())
        if (count := count_of_requests(question.value))
    }
