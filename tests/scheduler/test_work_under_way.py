"""After a tool has said that its action is requested or partly done, the work is not run again."""

import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt

from copilot_tools import Outcome, QueueControl, Task, task_workers, with_verification
from copilot_tools.respond import Response, WorkflowState, outcome_tool, workflow_tool
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn
from tests.run_modes import sync_and_async
from tests.scheduler.test_waiting import http_error

SEND = tool_call("send")


def payer(paid, *after, status="requested", **options):
    """An agent that pays and then takes the steps `after`. An exception is raised by its model."""

    @outcome_tool
    def pay() -> Outcome:
        """Pay."""
        paid.append(status)
        return Outcome(status, "The bank answered.")

    def send() -> str:
        """Send the receipt."""
        raise OSError("The mail server is down.")

    def ask_and_send() -> str:
        """Ask a person, and send the receipt."""
        return interrupt("Send it?") and send()

    def script(messages):
        if not any(message.type == "ai" for message in messages):
            return tool_call("pay")
        step = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(step, Exception):
            raise step
        return step() if callable(step) else step

    left = list(after)
    return agent(script, [pay, send, ask_and_send], None, **options)


def assert_failed_at_once(state, cause):
    (task,) = state["tasks"]
    assert (task["status"], task["attempts"]) == ("failed", 1)
    assert cause in task["result"] and "could repeat its work" in task["result"]


@sync_and_async
@pytest.mark.parametrize("status", ["requested", "partial"])
@pytest.mark.parametrize(
    ("step", "cause"),
    [(SEND, "mail server"), (KeyError("choices"), "choices"), (http_error(429), "429")],
    ids=["tool", "model", "rate limit"],
)
def test_an_agent_that_then_raises_fails_at_once(run, status, step, cause):
    paid = []
    assert_failed_at_once(
        run(task_workers(payer(paid, step, status=status)), {"tasks": ["Pay"]}), cause
    )
    assert paid == [status]


def test_after_an_action_that_failed_outright_it_is_tried_again():
    paid = []
    task_workers(payer(paid, SEND, status="failed")).invoke({"tasks": ["Pay"]})
    assert paid == ["failed"] * 3


def test_a_providers_error_that_became_a_message_changes_nothing():
    paid = []
    worker = payer(paid, http_error(429), middleware=[ModelRetryMiddleware(max_retries=0)])
    assert_failed_at_once(task_workers(worker).invoke({"tasks": ["Pay"]}), "429")
    assert len(paid) == 1


def test_a_function_that_keeps_its_agents_messages_to_itself_is_not_run_again():
    paid, task = [], Task("Pay", changes={7: "paid"})
    inner = payer(paid, "Paid.")
    graph = task_workers(lambda state: inner.invoke(state)["messages"][-1].text, world={7: "due"})
    assert_failed_at_once(graph.invoke({"tasks": [task]}), "'paid'")
    assert len(paid) == 1


def test_an_agent_that_runs_out_of_time_is_not_run_again():
    paid = []
    worker = payer(paid, lambda: threading.Event().wait(2) or "Paid.")
    graph = task_workers(worker, timeout=1, check=lambda task: False)
    (task,) = graph.invoke({"tasks": ["Pay"]})["tasks"]
    assert (task["status"], len(paid)) == ("failed", 1) and "timeout" in task["result"]


@sync_and_async
def test_with_a_checkpointer_it_still_goes_on_after_a_rate_limit(run, thread):
    paid = []
    graph = task_workers(payer(paid, http_error(429), "Asked."), checkpointer=InMemorySaver())
    assert run(graph, {"tasks": ["Pay"]}, thread)["tasks"][0]["status"] == "done"
    assert len(paid) == 1


@sync_and_async
def test_a_request_from_before_a_rate_limit_is_remembered(run, thread):
    paid = []
    worker = payer(paid, http_error(429), KeyError("choices"))
    state = run(task_workers(worker, checkpointer=InMemorySaver()), {"tasks": ["Pay"]}, thread)
    assert_failed_at_once(state, "choices")
    assert len(paid) == 1


@sync_and_async
@pytest.mark.parametrize("step", [SEND, tool_call("ask_and_send")], ids=["middleware", "tool"])
def test_a_request_from_before_a_pause_is_remembered(run, thread, step):
    paid = []
    worker = payer(paid, step, middleware=[HumanInTheLoopMiddleware({"send": True})])
    graph = task_workers(worker, checkpointer=InMemorySaver())
    assert "__interrupt__" in run(graph, {"tasks": ["Pay"]}, thread)
    approval = Command(resume={"decisions": [{"type": "approve"}]})
    assert_failed_at_once(run(graph, approval, thread), "mail server")
    assert len(paid) == 1


@sync_and_async
def test_a_subagents_request_is_remembered_by_a_new_graph_after_a_pause(run, thread):
    paid, saver = [], InMemorySaver()

    def billing() -> str:
        """Have a subagent pay."""
        return payer(paid, "Asked.").invoke({"messages": "Pay"})["messages"][-1].text

    def ask() -> str:
        """Ask a person."""
        return interrupt("Go on?")

    def build():
        worker = agent(by_turn(tool_call("billing"), tool_call("ask"), "Ok."), [billing, ask], None)
        return task_workers(worker, check=lambda task: "Not paid.", checkpointer=saver)

    run(build(), {"tasks": ["Pay"]}, thread)
    assert_failed_at_once(run(build(), Command(resume="yes"), thread), "Not paid.")
    assert len(paid) == 1


@sync_and_async
def test_a_function_that_stopped_the_run_starts_again_only_if_it_is_named(run, thread):
    requests = []

    def pay(state):
        requests.append(request.invoke({}))
        if len(requests) == 1:
            raise KeyError("down")

    graph = task_workers(pay, stop_on=(KeyError,), checkpointer=InMemorySaver())
    with pytest.raises(KeyError):
        run(graph, {"tasks": ["Pay"]}, thread)
    assert_failed_at_once(run(graph, None, thread), "broke off")
    assert len(requests) == 1
    QueueControl(graph, thread).retry(["Pay"])
    assert (run(graph, None, thread)["tasks"][0]["status"], len(requests)) == ("done", 2)


def verified_workflow(pay):
    builder = StateGraph(WorkflowState).set_entry_point("answer")
    Response("answer", payload=lambda variables: pay()).add_to(builder)
    graph = with_verification(builder.compile(), world={7: "due"}, changes={7: "paid"})
    return workflow_tool(graph, name="pay", description="Pay.", args_schema={"type": "object"})


def with_artifact(pay):
    options = {"name": "pay", "description": "Pay.", "response_format": "content_and_artifact"}
    return StructuredTool.from_function(lambda: ("Asked.", pay()), **options)


@pytest.mark.parametrize("as_tool", [verified_workflow, with_artifact])
def test_a_request_counts_even_if_the_tools_message_does_not_say_so(as_tool):
    paid = []
    pay = as_tool(lambda: paid.append(1) or Outcome("requested", "Asked."))
    worker = agent(by_turn(tool_call("pay"), "Paid."), [pay], None)
    graph = task_workers(worker, check=lambda task: "Not paid.")
    assert_failed_at_once(graph.invoke({"tasks": ["Pay"]}), "Not paid.")
    assert len(paid) == 1


class TwoPartError(Exception):
    """Like many providers' errors, it cannot be unpickled."""

    def __init__(self, text, *, code):
        super().__init__(text)


@outcome_tool
def request() -> Outcome:
    """Ask the bank."""
    return Outcome("requested", "Asked.")


def request_and_then(state):
    request.invoke({})
    if state["current_task"] == "return":
        return False
    raise OSError("Down.") if state["current_task"] == "raise" else TwoPartError("Odd.", code=1)


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, get_context("spawn"))]
)
def test_it_holds_on_an_executor(pool):
    with pool(1) as executor:
        graph = task_workers(request_and_then, executor=executor)
        for title, cause in [("return", "False"), ("raise", "OSError: Down."), ("odd", "Odd.")]:
            assert_failed_at_once(graph.invoke({"tasks": [title]}), cause)
        stopping = task_workers(request_and_then, executor=executor, stop_on=(OSError,))
        with pytest.raises(OSError, match="Down"):
            stopping.invoke({"tasks": ["raise"]})


def return_a_lock(state):
    return {"lock": threading.Lock()}


def test_a_worker_whose_result_cannot_leave_its_process_is_not_run_again():
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        state = task_workers(return_a_lock, executor=executor).invoke({"tasks": ["Pay"]})
    assert_failed_at_once(state, "could not be sent back: cannot pickle")
