"""Read how a worker's attempt ended from what it returned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langgraph.types import Command

from .._compat import INTERRUPT_KEY
from .._state import as_dict, last_words
from ..agent.history import is_task_reply
from ..agent.prompt import REMINDER_NAME
from ..queue.records import TaskRecord, as_items, is_record
from ..queue.transitions import Ending
from ..respond.outcome import Outcome
from ..verify.report import Report
from .additions import read_additions


class WorkerOutput(NamedTuple):
    """How the attempt ended, the tasks that it added, and whether its own tool marked it done."""

    ending: Ending
    added: list[TaskRecord]
    marked_done: bool = False


def read_output(task: TaskRecord, output: Any, has_tool: bool) -> WorkerOutput:
    """Read a worker's return value. `has_tool` says that it is known to have the task tool."""
    output = output.update if isinstance(output, Command) else output
    if isinstance(output, Outcome | Report):
        return WorkerOutput(_of_value(output), [])
    try:
        state = as_dict(output)
    except TypeError:
        return WorkerOutput(_of_value(output), [])
    items = as_items(state.get("tasks"))
    own = [item for item in items if is_record(item) and item["id"] == task["id"]]
    added = read_additions(task, [item for item in items if item not in own])
    latest = max(own, key=lambda record: record["revision"], default=task)
    return WorkerOutput(_of_state(state, task, latest, has_tool), added, latest["status"] == "done")


def _of_value(value: Any) -> Ending:
    if isinstance(value, Outcome):
        if value.status == "done":
            return Ending("finished", value.summary)
        # Not tried again: a request or a part of the work is already out there.
        return Ending("stopped", str(value).split("\n")[0])
    if isinstance(value, Report):
        return Ending("finished" if value.passed else "unfinished", str(value))
    if value is False:
        return Ending("unfinished", "The worker returned False.")
    return Ending("finished", None if value is None else str(value))


def _of_state(
    state: Mapping[str, Any], task: TaskRecord, latest: TaskRecord, has_tool: bool
) -> Ending:
    verification, response = state.get("verification"), state.get("response")
    if isinstance(verification, Mapping) and verification.get("passed") is False:
        return Ending("unfinished", str(Outcome.from_report(verification)))
    if isinstance(response, Mapping) and "error" in response:
        return Ending("unfinished", str(response["error"]))
    if isinstance(response, Mapping) and "outcome" in response:
        return _of_value(Outcome(**response["outcome"]))
    if latest["status"] in ("done", "failed"):
        return Ending("finished" if latest["status"] == "done" else "stopped", latest["result"])
    if INTERRUPT_KEY in state:
        return Ending("stopped", "The worker paused where it cannot be resumed.")
    # A function may have run an agent, which shows that it has the tool only by these signs.
    messages = as_items(state.get("messages"))
    used_tool = any(is_task_reply(m) or getattr(m, "name", None) == REMINDER_NAME for m in messages)
    if has_tool or used_tool or latest["revision"] > task["revision"]:
        reason = latest["result"] if latest["attempts"] > task["attempts"] else None
        return Ending("unfinished", reason or "The worker ended without mark_done.")
    return Ending("finished", last_words(state.get("messages")))
