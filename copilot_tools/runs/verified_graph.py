"""Keep the work of a wrapped graph, which is stored in a subgraph until that has finished."""

from typing import Any

from langgraph.types import Command, StateSnapshot

from .._langgraph.channels import state_channels
from .._langgraph.checkpoints import stored_run
from .._steps import Steps
from ..scheduler.guarded_graph import GuardedGraph, tasks_in, unfinished
from ..tasks.state import LIST_KEYS, START_KEY, is_queue_channel
from ..tasks.view import Queue
from .turn_sending import stored_outbox
from .turn_tasks import queue_in


class VerifiedGraph(GuardedGraph):
    """The graph that `with_verification` returns."""

    def has_queue(self) -> bool:
        return is_queue_channel(state_channels(self).get("tasks"))

    def would_lose_work(self, state: StateSnapshot) -> bool:
        queue = queue_in(state.values)
        # A run that has ended is among the values already, but a fresh start would drop it.
        just_ended = any(task.name == "run" and task.result for task in state.tasks)
        return bool(just_ended and queue.records) or _has_moved_on(state, queue)

    def is_sending(self, state: StateSnapshot, saver: Any) -> Steps[bool]:
        start = state.values.get(START_KEY) or {}
        outbox = yield from stored_outbox(start, stored_run(state.config, saver))
        return outbox is not None and not outbox.is_finished

    def check_command(self, command: Command[Any], state: StateSnapshot) -> None:
        update = command.update if isinstance(command.update, dict) else {}
        adds_tasks = (self.has_queue() and tasks_in(command)) or update.keys() & set(LIST_KEYS)
        if adds_tasks and "run" in state.next:  # the subgraph would never see them
            raise unfinished("A Command that changes the queue", state)


def _has_moved_on(state: StateSnapshot, queue: Queue) -> bool:
    """Whether any subgraph has done something with the queue that `queue` does not show."""
    for inner in (task.state for task in state.tasks if isinstance(task.state, StateSnapshot)):
        records = queue_in(inner.values).records
        working = records and any(task.name == "work" for task in inner.tasks)
        if working or (records and records != queue.records) or _has_moved_on(inner, queue):
            return True
    return False
