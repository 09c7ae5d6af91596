"""Which worker a task goes to."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._errors import SetupError
from .._text import some
from ..tasks.records import TaskRecord
from .runner import Runner


@dataclass(frozen=True)
class Team:
    """The workers of one `task_workers`, by name. A lone worker's name may be empty."""

    runners: Mapping[str, Runner]

    def __post_init__(self) -> None:
        if not self.runners:
            raise ValueError("task_workers needs at least one worker.")

    def why_nobody_takes(self, task: TaskRecord) -> str | None:
        """Why no worker may take the task, if none may."""
        assignee = task.get("assignee")
        if assignee in self.runners or (assignee is None and len(self.runners) == 1):
            return None
        names = some(list(self.runners), len(self.runners))
        if assignee is None:
            return f"Task {task['title']!r} has no assignee. Give it one of {names}."
        problem = f"Task {task['title']!r} is for {assignee!r}, which is no worker's name."
        if "" in self.runners:
            return f"{problem} Name the workers, as in task_workers({{{assignee!r}: worker}})."
        return f"{problem} The workers are {names}."

    def runner_for(self, task: TaskRecord) -> Runner:
        """The runner of the task's assignee. It raises if there is none."""
        if problem := self.why_nobody_takes(task):
            raise SetupError(problem)
        return self.runners[task.get("assignee", next(iter(self.runners)))]
