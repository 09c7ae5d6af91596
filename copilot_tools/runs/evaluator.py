"""Score a verified run, in the form that LangSmith and `agentevals` use."""

from collections.abc import Mapping
from typing import Any

from langgraph.types import GraphOutput

from .._state import as_dict
from ..verify.report.result import Report

_NO_REPORT = (
    "The output holds no verification report. The run paused or raised, or its graph is not "
    "wrapped in with_verification."
)


def verification_evaluator(outputs: Any, **kwargs: Any) -> dict[str, Any]:
    """Turn a report into `{"key", "score", "comment"}`. Pass it in LangSmith's `evaluators=`.

    The score is whether the report passed, and the comment is its text. No report is a fail.

    Args:
        outputs: The final state of a verified graph, a `Report`, or a report as it is stored.
        kwargs: Not used. They let it be called as `agentevals` evaluators are.

    >>> from copilot_tools import verify_state
    >>> verification_evaluator(verify_state(start={"n": 1}, final={"n": 2}, changes={"n": 2}))
    {'key': 'final_state', 'score': True, 'comment': 'PASSED: the final state is as expected'}
    """
    report = _report_in(outputs)
    comment = _NO_REPORT if report is None else report.to_text()
    return {"key": "final_state", "score": bool(report), "comment": comment}


def _report_in(outputs: Any) -> Report | None:
    if isinstance(outputs, GraphOutput):
        return None if outputs.interrupts else _report_in(as_dict(outputs.value))
    if isinstance(outputs, Report):
        return outputs
    if not isinstance(outputs, Mapping):
        return None
    if outputs.keys() >= {"version", "passed", "differences"}:
        return Report.from_dict(outputs)
    # LangSmith puts a result that is not a dict under `output`.
    return _report_in(outputs.get("verification", outputs.get("output")))
