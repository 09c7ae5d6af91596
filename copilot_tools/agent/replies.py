"""What a model is told to do next. A small model follows short orders, and echoes all else."""

from .._text import plural, some
from ..attempts.worker import first_message
from ..tasks.records import TaskRecord, outcome_of
from ..tasks.view import Queue, titles

WHEN_IT_ENDS = (
    "If it is finished, call mark_done. If it cannot or must not be done, call mark_failed."
)
ALREADY_WORKED = "If your earlier calls did this already, do not repeat them: call mark_done."


def quote(task: TaskRecord) -> str:
    return some([task["title"]])


def if_called_off(task: TaskRecord) -> str:
    """What is added to an order that comes after the user's answer, which it must not overrule."""
    mode = "cancel" if "planned" in task and not task["attempts"] else "mark_failed"
    return f"If the user has called this task off, do not do it: call {mode}."


def request_for(task: TaskRecord, queue: Queue) -> str:
    """The task as a plain request: its title, and the results of the tasks that it depends on."""
    needs = task.get("depends_on", ())
    inputs = [(other, outcome_of(other)) for other in queue.records if other["id"] in needs]
    return first_message({**task, "result": None}, inputs)


def next_step(queue: Queue, *, just_taken: bool = False, worked: bool = False) -> str:
    """The last line of a reply. Without it, a small model stops to report each reply.

    `worked` says that it called other tools while it had no task.
    """
    if queue.current is None and (ready := queue.ready()):
        return f"{plural(len(ready), 'task')} to go. Call get_next now."
    if queue.current is None:
        return " ".join(["No task is left for you.", *_what_is_not_done(queue)])
    if just_taken and worked:
        return ALREADY_WORKED
    if just_taken:
        return "Do it now with your other tools. When it has worked, call mark_done."
    # The work may have been done already, so this must not read as an order to do it again.
    return WHEN_IT_ENDS


def _what_is_not_done(queue: Queue) -> list[str]:
    blocked = queue.blocked()
    groups = {"Failed": titles(queue.having("failed")), "Blocked": titles(blocked)}
    for task in queue.open_tasks():
        if task not in blocked:
            is_anothers = queue.is_for_another(task)
            label = f"Left for {task['assignee']}" if is_anothers else "Waiting for other tasks"
            groups.setdefault(label, []).append(task["title"])
    groups["Sent again under a used id, and not run"] = titles(queue.resent())
    lines = [f"{label}: {some(found, 3)}." for label, found in groups.items() if found]
    return [*lines, "Do not report those as done."] if lines else []
