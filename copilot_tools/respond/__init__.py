"""Results that say exactly how far an action got, and workflows that answer with them."""

from typing import TYPE_CHECKING

from .._lazy import import_name

if TYPE_CHECKING:
    from .outcome import Outcome
    from .response import Response, WorkflowState
    from .tools import WorkflowTool, outcome_tool, workflow_tool
    from .workflows.loading import load_workflow
else:
    _HOMES = {
        ".outcome": ["Outcome"],
        ".response": ["Response", "WorkflowState"],
        ".tools": ["WorkflowTool", "outcome_tool", "workflow_tool"],
        ".workflows.loading": ["load_workflow"],
    }

    def __getattr__(name):
        return import_name(__name__, _HOMES, name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Outcome",
    "Response",
    "WorkflowState",
    "WorkflowTool",
    "load_workflow",
    "outcome_tool",
    "workflow_tool",
]
