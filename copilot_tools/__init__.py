"""A task queue, final-state verification and honest tool responses for LangGraph agents."""

from .respond.outcome import Outcome
from .tasks.handoff import make_handoff_tool
from .tasks.helpers import add_tasks, get_current_task, task_table
from .tasks.records import Task, TaskRecord
from .tasks.state import CurrentTask, TaskListState, TaskQueue, TaskState, task_lists
from .tasks.tool import make_task_tool, task_management_tool
from .tasks.workers import task_workers
from .verification.node import VerificationState, verification_node
from .verification.trials import pass_hat_k, run_trials
from .verification.wrapper import with_verification
from .verify.check import assert_state, verify_state
from .verify.diff import Difference
from .verify.report import Report, VerificationError

__all__ = [
    "CurrentTask",
    "Difference",
    "Outcome",
    "Report",
    "Task",
    "TaskListState",
    "TaskQueue",
    "TaskRecord",
    "TaskState",
    "VerificationError",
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
    "verification_node",
    "verify_state",
    "with_verification",
]
