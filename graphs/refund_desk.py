"""Three runs that all say "refunded", and what each really did. Run: python -m graphs.refund_desk

The model is scripted. Pass any LangChain chat model to `build_graph` to use a real one.
"""

from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from copilot_tools import Outcome, Report, TaskState, task_management_tool, with_verification
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import ScriptedModel, task_call, tool_call

Orders = dict[str, dict[str, Any]]

JOB = {"messages": "Work the queue.", "tasks": ["Refund A17"]}
CHANGES = {"A17": {"status": "refunded"}}
RUNS = {
    "A: refunds A17": [tool_call("refund", order="A17")],
    "B: only writes a note": [tool_call("write_note", text="A17 should be refunded.")],
    "C: refunds both": [tool_call("refund", order="A17"), tool_call("refund", order="B02")],
}


def new_orders() -> Orders:
    return {"A17": {"status": "paid", "total": 1200}, "B02": {"status": "shipped", "total": 800}}


def build_agent(model: BaseChatModel, orders: Orders) -> CompiledStateGraph[Any, Any, Any, Any]:
    @outcome_tool
    def refund(order: str) -> Outcome:
        """Refund an order."""
        if order not in orders:
            return Outcome("failed", f"There is no order {order}.")
        orders[order]["status"] = "refunded"
        return Outcome("done", f"Refunded {order}.")

    @outcome_tool
    def write_note(text: str) -> Outcome:
        """Leave a note for the back office."""
        return Outcome("requested", f"Left a note for the back office: {text}")

    tools = [task_management_tool, refund, write_note]
    with_tools = model.bind_tools(tools)

    def think(state: TaskState) -> dict[str, Any]:
        return {"messages": [with_tools.invoke(state["messages"])]}

    builder = StateGraph(TaskState)
    builder.add_node("agent", think).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    builder.add_conditional_edges("agent", tools_condition)
    return builder.compile(name="refund_desk")


def build_graph(model: BaseChatModel, orders: Orders) -> CompiledStateGraph[Any, Any, Any, Any]:
    return with_verification(build_agent(model, orders), world=orders, changes=CHANGES)


def scripted(work: list[ToolCall]) -> ScriptedModel:
    """A model that takes the task, makes these calls, and claims success whatever they were."""
    return ScriptedModel(
        script=[task_call("get_next"), work, task_call("mark_done"), "Order A17 is refunded."]
    )


def main() -> None:
    for name, work in RUNS.items():
        state = build_graph(scripted(work), new_orders()).invoke(JOB)
        print(f"Scripted run {name}\n{Report.from_dict(state['verification'])}\n")


if __name__ == "__main__":
    main()
