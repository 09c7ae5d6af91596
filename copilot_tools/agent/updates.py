"""Read the queue as the running agent sees it, and write its changes in the state's layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.nodes import agent_name
from .._state import as_dict
from .._steps import Steps
from ..tasks import context
from ..tasks.records import TaskRecord
from ..tasks.state import no_task, read_queue, uses_records
from ..tasks.view import Queue
from .dropped_steps import remember


def visible_queue(state: Any, config: RunnableConfig, assignee: str | None = None) -> Queue:
    """The queue as the agent that is running may work it. `assignee` replaces the agent's name."""
    queue = read_queue(state)
    if uses_records(as_dict(state)):
        context.refuse_shallow(checkpointer_of(config))
    return replace(queue, subagent=context.subagent(config), agent=assignee or agent_name(config))


def publish(
    state: Any, queue: Queue, changed: Sequence[TaskRecord], config: RunnableConfig
) -> Steps[None]:
    """Report these changes, and keep them through a dropped step."""
    if not queue.assigned:  # task_workers reports on its own tasks, once it has checked them
        context.announce(changed)
    if uses_records(as_dict(state)):
        yield from remember(changed, config)


def state_update(
    state: Any, before: Queue, after: Queue, changed: Sequence[TaskRecord]
) -> dict[str, Any]:
    """The update that turns one queue into the other, in which these records have changed."""
    values = as_dict(state)
    if uses_records(values):
        update: dict[str, Any] = {"tasks": list(changed)} if changed else {}
        if not before.subagent:
            update["current_task"] = after.current["title"] if after.current else no_task(state)
        return update
    # Unset keys are written too. The next call then sees which of them the state declares.
    old = dict(before.lists())
    return {
        key: no_task(state) if new is None else new
        for key, new in after.lists().items()
        if new != old[key] or key not in values
    }
