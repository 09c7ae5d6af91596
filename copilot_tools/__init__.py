"""A task queue, final-state verification and honest tool responses for LangGraph agents."""

from ._errors import SetupError
from .agent.handoff import make_handoff_tool
from .agent.tool import make_task_tool, task_management_tool
from .queue.helpers import add_tasks, get_current_task, task_table
from .queue.records import Task, TaskRecord
from .queue.state import CurrentTask, TaskListState, TaskQueue, TaskState, task_lists
from .queue.view import TaskLists
from .respond.outcome import Outcome
from .runs.control import QueueControl
from .runs.evaluator import verification_evaluator
from .runs.node import VerificationNode, VerificationState, verification_node
from .runs.trials import Trials, pass_hat_k, run_trials
from .runs.wrapper import with_verification
from .verify.compare import assert_state, verify_state
from .verify.diff import Difference
from .verify.report import Report, VerificationError
from .workers.dispatch import task_workers

__all__ = [
    "CurrentTask",
    "Difference",
    "Outcome",
    "QueueControl",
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
    "get_current_task",
    "make_handoff_tool",
    "make_task_tool",
    "pass_hat_k",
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
