"""A worker with no task tool and no check, whose conversation shows that it did not succeed."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from langchain.agents.middleware import TodoListMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import StructuredTool, ToolException

from copilot_tools import Outcome, Task, task_workers
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import tool_call
from tests.helpers import DONE, Total, agent, by_turn
from tests.run_modes import sync_and_async

FIND, REFUND = tool_call("find"), tool_call("refund", order=7)
MISSING = tool_call("refund", order=99)
WRITTEN = '{"name": "refund", "arguments": {"order": 7}}'


def work(run, *script, task="Refund order 7", agent_options=None, **options):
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

    def plain_pay(status: str) -> Outcome:
        """Pay, without `outcome_tool`."""
        return Outcome(status, "The bank answered.")

    as_tool = partial(StructuredTool.from_function, refund, handle_tool_error=True)
    tools = [as_tool(), as_tool(name="direct", return_direct=True), find, pay, plain_pay]
    graph = task_workers(agent(by_turn(*script), tools, None, **agent_options or {}), **options)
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
        '{"name": "refund", "args": {"order": 7}}',
        '{"arguments": {"order": 7}, "name": "refund"}',
        "[refund(order=7)]",
        "```tool_code\nrefund(order=7)\n```",
        'Action: refund\nAction Input: {"order": 7}',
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
        [tool_call("refnud", order=7), REFUND, "Refunded."],
        ["No tool was needed."],
        [REFUND, "I ran this:\nrefund(order=7)"],
    ],
    ids=["quoted", "data", "not its", "corrected", "paid later", "misspelt", "no calls", "recap"],
)
def test_these_are_still_done(script):
    assert work(invoke, *script)[0]["status"] == "done"


@sync_and_async
def test_a_worker_whose_every_call_failed_is_not_done_and_not_run_again(run):
    task, calls = work(run, MISSING, "Order 99 is refunded.")
    assert (task["status"], calls) == ("failed", [99])
    assert "There is no order 99." in task["result"]


@pytest.mark.parametrize("status", ["failed", "partial"])
@pytest.mark.parametrize("tool", ["pay", "plain_pay"])
def test_a_last_outcome_that_says_no_is_not_done(status, tool):
    with ThreadPoolExecutor(1) as pool:
        task, _ = work(invoke, FIND, tool_call(tool, status=status), "Paid.", executor=pool)
    assert (task["status"], task["attempts"]) == ("failed", 1)
    assert "The bank answered." in task["result"]


def test_a_check_decides_in_place_of_the_doubt():
    task, _ = work(invoke, MISSING, "There is none.", check=lambda t: "none" in t["result"])
    assert (task["status"], task["result"]) == ("done", "There is none.")
    checked = Task("Refund order 7", changes={7: "refunded"})
    task, _ = work(invoke, FIND, WRITTEN, task=checked, world={7: "paid"}, repeatable=["find"])
    assert (task["status"], task["attempts"]) == ("failed", 3)


@pytest.mark.parametrize(("call", "status"), [(MISSING, "failed"), (REFUND, "done")])
def test_a_structured_response_or_a_todo_list_is_not_work(call, status):
    respond = tool_call("Total", **dict.fromkeys(Total.model_fields, 1))
    options = {"response_format": ToolStrategy(Total), "middleware": [TodoListMiddleware()]}
    plan = tool_call("write_todos", todos=[])
    assert work(invoke, plan, call, respond, agent_options=options)[0]["status"] == status


def test_a_return_direct_tool_that_fails_is_not_run_again():
    task, calls = work(invoke, tool_call("direct", order=99))
    assert (task["status"], calls) == ("failed", [99])


@pytest.mark.parametrize("name", ["refund", "direct", "no_such_tool"])
def test_a_call_that_was_invalid_is_tried_again(name):
    task, calls = work(invoke, tool_call(name, number=7), "Refunded.")
    assert (task["status"], task["attempts"], calls) == ("failed", 3, [])


@pytest.mark.parametrize("status", ["done", "requested", "partial", "failed"])
def test_whatever_a_tool_says_of_itself_it_is_not_run_again(status):
    checked = Task("Pay", changes={7: "paid"})
    script = tool_call("pay", status=status), FIND, "Paid."
    task, _ = work(invoke, *script, task=checked, world={7: "due"}, repeatable=["find"])
    assert (task["status"], task["attempts"]) == ("failed", 1) and '"pay"' in task["result"]


@pytest.mark.parametrize(
    "script",
    [[FIND, MISSING], [MISSING, FIND], [REFUND, MISSING], [[REFUND, MISSING]]],
    ids=["after a look-up", "before a look-up", "after another refund", "beside another refund"],
)
@pytest.mark.parametrize("marks", [False, True])
def test_a_tool_whose_last_call_failed_is_not_made_up_for_by_other_calls(script, marks):
    options = {"agent_options": {"middleware": [TaskQueueMiddleware(max_reminders=0)] * marks}}
    task, _ = work(invoke, *script, *[DONE] * marks, "Refunded.", **options)
    assert task["status"] == "failed" and "The last call of refund failed" in task["result"]


def test_a_check_that_passes_makes_a_task_done_after_a_request():
    task, _ = work(invoke, tool_call("pay", status="requested"), "Asked.", check=lambda task: True)
    assert task["status"] == "done"


def test_an_outcome_in_an_artifact_of_the_users_own_counts():
    direct = {"return_direct": True, "response_format": "content_and_artifact"}
    pay = StructuredTool.from_function(
        lambda: ("Declined.", {"outcome": "failed"}), name="pay", description="Pay.", **direct
    )
    graph = task_workers(agent([tool_call("pay")], [pay], None))
    (task,) = graph.invoke({"tasks": ["Pay"]})["tasks"]
    assert (task["status"], task["result"]) == ("failed", "Declined.")
