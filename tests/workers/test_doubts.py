"""A worker with no task tool and no check, whose conversation shows that it did not succeed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.tools import StructuredTool, ToolException

from copilot_tools import Outcome, Task, task_workers
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn
from tests.run_modes import sync_and_async

FIND, REFUND = tool_call("find"), tool_call("refund", order=7)
MISSING = tool_call("refund", order=99)
WRITTEN = '{"name": "refund", "arguments": {"order": 7}}'


def work(run, *script, task="Refund order 7", **options):
    """The task's record, and the orders that the refund tool was called for."""
    calls = []

    def refund(order: int) -> str:
        """Refund an order."""
        calls.append(order)
        if order == 99:
            raise ToolException("There is no order 99.")
        return "Refunded."

    def find() -> str:
        """Find the order."""
        return "It is order 7."

    @outcome_tool
    def pay(status: str) -> Outcome:
        """Pay."""
        return Outcome(status, "The bank answered.")

    tools = [StructuredTool.from_function(refund, handle_tool_error=True), find, pay]
    graph = task_workers(agent(by_turn(*script), tools, None), **options)
    return run(graph, {"tasks": [task]})["tasks"][0], calls


def invoke(graph, job):
    return graph.invoke(job)


@pytest.mark.parametrize(
    "text",
    [
        WRITTEN,
        f"<tools>\n{WRITTEN}\n</tools>\n\nOrder 7 has been refunded.",
        f"<tool_call>{WRITTEN[:-3]}",
        '{"type": "function", "name": "refund", "parameters": {"order": 7}}',
        "{'name': 'refund', 'arguments': {'order': 7}}",
        '<function=refund>{"order": 7}</function>',
        '<invoke name="refund"><parameter name="order">7</parameter></invoke>',
        '[TOOL_CALLS]refund[ARGS]{"order": 7}',
    ],
)
def test_a_call_that_is_only_written_as_text_is_tried_again_and_never_done(text):
    task, calls = work(invoke, text)
    assert (task["status"], task["attempts"], calls) == ("failed", 3, [])
    assert "wrote a call of refund as text" in task["result"]


@sync_and_async
def test_after_other_calls_it_is_not_tried_again(run):
    task, calls = work(run, tool_call("refund", order=6), WRITTEN)
    assert (task["status"], calls) == ("failed", [6])


@pytest.mark.parametrize(
    "script",
    [
        [REFUND, f"I called {WRITTEN}."],
        ['{"name": "Oak Garage", "arguments": ["It is cheap."]}'],
        ['{"name": "summarise", "arguments": {}}'],
        [MISSING, REFUND, "Refunded."],
        [tool_call("pay", status="failed"), tool_call("pay", status="done"), "Paid."],
        [FIND, MISSING, "Order 7 is the only one."],
        ["No tool was needed."],
    ],
    ids=["quoted", "data", "no tool of its", "corrected", "paid later", "partly", "no calls"],
)
def test_these_are_still_done(script):
    assert work(invoke, *script)[0]["status"] == "done"


@sync_and_async
def test_a_worker_whose_every_call_failed_is_not_done_and_not_run_again(run):
    task, calls = work(run, MISSING, "Order 99 is refunded.")
    assert (task["status"], calls) == ("failed", [99])
    assert "There is no order 99." in task["result"]


@pytest.mark.parametrize("status", ["failed", "partial"])
def test_a_last_outcome_that_says_no_is_not_done(status):
    with ThreadPoolExecutor(1) as pool:
        task, _ = work(invoke, FIND, tool_call("pay", status=status), "Paid.", executor=pool)
    assert (task["status"], task["attempts"]) == ("failed", 1)
    assert "The bank answered." in task["result"]


def test_a_check_decides_in_place_of_the_doubt():
    task, _ = work(invoke, MISSING, "There is none.", check=lambda t: "none" in t["result"])
    assert (task["status"], task["result"]) == ("done", "There is none.")
    checked = Task("Refund order 7", changes={7: "refunded"})
    task, _ = work(invoke, FIND, WRITTEN, task=checked, world={7: "paid"})
    assert (task["status"], task["attempts"]) == ("failed", 3)
