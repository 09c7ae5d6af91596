"""A JavaScript Response beside the same graph with a Python payload."""

from langgraph.graph import StateGraph
from pydantic import BaseModel

from copilot_tools.respond import Response, WorkflowState, workflow_tool

from .common import header, row, seconds

CALLS = 500


class Order(BaseModel):
    order: str


def milliseconds(payload):
    builder = StateGraph(WorkflowState).set_entry_point("answer")
    Response("answer", payload=payload).add_to(builder)
    tool = workflow_tool(builder.compile(), name="t", description="d", args_schema=Order)
    assert tool.invoke({"order": "A17"}) == {"result": {"order": "A17"}, "status": "success"}
    return seconds(lambda: [tool.invoke({"order": "A17"}) for _ in range(CALLS)], 5) / CALLS * 1e3


if __name__ == "__main__":
    python = milliseconds(
        lambda variables: {"result": variables["prevPayload"], "status": "success"}
    )
    js = milliseconds("(() => { return { result: prevPayload, status: 'success' }; })()")
    header("Python payload, ms a call", "JavaScript payload", "Overhead")
    row(f"{python:.2f}", f"{js:.2f}", f"{js - python:.2f}")
