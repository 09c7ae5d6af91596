"""Work that only looks finished is not done."""

from contextlib import suppress

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import create_react_agent

from copilot_tools import task_management_tool, task_workers
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import DONE, NEXT, agent, statuses

JOB = {"messages": "Go.", "tasks": ["Pay"]}
PAY = tool_call("pay")
AS_A_MESSAGE = ToolRetryMiddleware(max_retries=0)


def pay() -> str:
    """Pay."""
    raise ConnectionError("The bank is down.")


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("stop", "done"),
        ("length", "failed"),
        ("content_filter", "failed"),
        ("insufficient_system_resource", "failed"),
    ],
)
@pytest.mark.parametrize("kind", ["chain", "function"])
def test_data_that_was_made_of_half_a_reply(kind, reason, status):
    reply = AIMessage('{"iban": "DE89 37', response_metadata={"finish_reason": reason})
    model = ScriptedModel(script=lambda _: reply)
    worker = {
        "chain": ChatPromptTemplate(["Extract it."]) | model | JsonOutputParser(),
        "function": lambda _: {"text": model.invoke("Extract it.").text},
    }[kind]
    assert statuses(task_workers(worker).invoke(JOB)) == {"Pay": status}


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_react_agent_that_runs_out_of_steps():
    def look() -> str:
        """Look."""
        return "Nothing."

    worker = create_react_agent(ScriptedModel(script=lambda _: tool_call("look")), [look])
    (task,) = task_workers(worker.with_config(recursion_limit=4)).invoke(JOB)["tasks"]
    assert task["status"] == "failed" and "need more steps" in task["result"]


@pytest.mark.parametrize("host", ["workers", "middleware"])
def test_mark_done_beside_a_call_that_fails(host):
    if host == "workers":
        tools = [pay, task_management_tool]
        graph = task_workers(agent([[PAY, DONE], "Paid."], tools, middleware=[AS_A_MESSAGE]))
    else:
        middleware = [AS_A_MESSAGE, TaskQueueMiddleware()]
        graph = agent([NEXT, [PAY, DONE], "Paid."], [pay], middleware=middleware)
    (task,) = graph.invoke(JOB)["tasks"]
    assert task["status"] == "failed" and "The last call of pay failed" in task["result"]


@pytest.mark.parametrize("has_answer", [False, True])
def test_a_new_message_does_not_make_up_for_a_failed_call(thread, has_answer):
    script = [NEXT, PAY, *["It failed."] * has_answer, DONE, "Paid."]
    options = {"middleware": [AS_A_MESSAGE] * has_answer, "checkpointer": InMemorySaver()}
    graph = agent(script, [pay, task_management_tool], **options)
    with suppress(ConnectionError):
        graph.invoke(JOB, thread)
    (task,) = graph.invoke({"messages": "Go on."}, thread)["tasks"]
    assert task["status"] == "current" and "The last call of pay" in task["result"]
