"""Results that say exactly how far an action got, and workflows that answer with them."""

from .outcome import Outcome
from .response import Response, WorkflowState
from .tools import WorkflowTool, outcome_tool, workflow_tool
from .workflows.loading import load_workflow

__all__ = [
    "Outcome",
    "Response",
    "WorkflowState",
    "WorkflowTool",
    "load_workflow",
    "outcome_tool",
    "workflow_tool",
]
