"""A task queue, final-state verification and honest tool responses for LangGraph agents."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._lazy import import_name

if TYPE_CHECKING:
    from ._errors import SetupError
    from ._refused import Refused
    from .agent.handoff import make_handoff_tool
    from .agent.planning import planning_tool
    from .agent.tool import make_task_tool, task_management_tool
    from .attempts.effects.declaration import effect, effect_key
    from .respond.outcome import Outcome
    from .runs.control import QueueControl
    from .runs.evaluator import verification_evaluator
    from .runs.node import VerificationNode, VerificationState, verification_node
    from .runs.trials import Trials, pass_hat_k, run_trials
    from .runs.wrapper import with_verification
    from .scheduler.graph import task_workers
    from .tasks.helpers import add_tasks, cancel_tasks, get_current_task
    from .tasks.records import Task, TaskRecord
    from .tasks.state import CurrentTask, TaskListState, TaskQueue, TaskState, task_lists
    from .tasks.tables.queue import task_table
    from .tasks.view import TaskLists
    from .verify.compare import assert_state, verify_state
    from .verify.diff.differ import Difference
    from .verify.report.result import Report, VerificationError
else:
    _HOMES = {
        "._errors": ["SetupError"],
        "._refused": ["Refused"],
        ".agent.handoff": ["make_handoff_tool"],
        ".agent.planning": ["planning_tool"],
        ".agent.tool": ["make_task_tool", "task_management_tool"],
        ".attempts.effects.declaration": ["effect", "effect_key"],
        ".respond.outcome": ["Outcome"],
        ".runs.control": ["QueueControl"],
        ".runs.evaluator": ["verification_evaluator"],
        ".runs.node": ["VerificationNode", "VerificationState", "verification_node"],
        ".runs.trials": ["Trials", "pass_hat_k", "run_trials"],
        ".runs.wrapper": ["with_verification"],
        ".scheduler.graph": ["task_workers"],
        ".tasks.helpers": ["add_tasks", "cancel_tasks", "get_current_task"],
        ".tasks.records": ["Task", "TaskRecord"],
        ".tasks.state": ["CurrentTask", "TaskListState", "TaskQueue", "TaskState", "task_lists"],
        ".tasks.tables.queue": ["task_table"],
        ".tasks.view": ["TaskLists"],
        ".verify.compare": ["assert_state", "verify_state"],
        ".verify.diff.differ": ["Difference"],
        ".verify.report.result": ["Report", "VerificationError"],
    }

    def __getattr__(name):
        if name in ("respond", "verify"):
            return import_module(f".{name}", __name__)
        return import_name(__name__, _HOMES, name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "CurrentTask",
    "Difference",
    "Outcome",
    "QueueControl",
    "Refused",
    "Report",
    "SetupError",
    "Task",
    "TaskListState",
    "TaskLists",
    "TaskQueue",
    "TaskRecord",
    "TaskState",
    "Trials",
    "VerificationError",
    "VerificationNode",
    "VerificationState",
    "add_tasks",
    "assert_state",
    "cancel_tasks",
    "effect",
    "effect_key",
    "get_current_task",
    "make_handoff_tool",
    "make_task_tool",
    "pass_hat_k",
    "planning_tool",
    "run_trials",
    "task_lists",
    "task_management_tool",
    "task_table",
    "task_workers",
    "verification_evaluator",
    "verification_node",
    "verify_state",
    "with_verification",
]
