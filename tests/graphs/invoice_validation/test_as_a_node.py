"""The graph inside a graph of the user's, and beside another batch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import Command

from copilot_tools import task_lists
from copilot_tools.testing import ScriptedModel, tool_call
from graphs.invoice_validation import checks, locking
from graphs.invoice_validation.errors import CannotRun, LedgerUnavailable
from graphs.invoice_validation.graph import InvoiceState, build_graph
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.policy import Policy
from graphs.invoice_validation.storage import exclusive
from graphs.invoice_validation.workers import RulesWorker
from tests.graphs.invoice_validation.files import HEADER, actions, write
from tests.helpers import DONE, by_turn

ROWS = [HEADER, "A,1,2024-01-01,10", "B,2,2999-01-01,20"]


def paths(name, *rows):
    return {"paths": [str(write(name, *rows))]}


def with_pay_node(invoices, paid):
    def pay(state):
        paid.extend(i["number"] for i in state["invoices"] if i["action"] == "pay")

    builder = StateGraph(InvoiceState).add_sequence([("check", invoices), pay])
    return builder.set_entry_point("check").compile(InMemorySaver())


def test_a_pay_node_is_told_once_and_other_tasks_are_left_alone(run, thread):
    paid = []
    graph = with_pay_node(build_graph(Ledger("l.db")), paid)
    given = paths("a.csv", *ROWS)
    first = run(graph, given | {"tasks": ["Write to the auditor"]}, thread)
    assert actions(first) == ["pay 10.00", "hold 20.00"]
    assert task_lists(first)["tasks_to_process"] == ["Write to the auditor"]

    assert run(graph, given | {"ask_for_review": True}, thread)["__interrupt__"]
    answer = {"source": "a.csv:3", "decision": "approved", "reviewer": "x", "reason": "y"}
    second = run(graph, Command(resume=[answer]), thread)
    assert actions(second) == ["approved earlier 10.00", "pay 20.00"]
    final = run(graph, given, thread)
    assert paid == ["1", "2"]
    assert task_lists(final)["tasks_to_process"] == ["Write to the auditor"]


def test_the_command_and_the_graph_know_what_the_other_handed_over(command):
    graph = build_graph(Ledger("invoices.db"))
    assert actions(graph.invoke(paths("a.csv", *ROWS[:2]))) == ["pay 10.00"]
    assert actions(command("a.csv")) == ["approved earlier 10.00"]
    command(write("b.csv", HEADER, "C,3,2024-01-01,30"))
    assert actions(graph.invoke({"paths": ["b.csv"]})) == ["approved earlier 30.00"]


def test_nothing_is_to_pay_from_a_batch_that_was_not_verified():
    ledger = Ledger("l.db")

    def skips_the_second(state):
        return None if state["current_task"].endswith(":3") else honest(state)

    honest = RulesWorker(ledger, Policy())
    given = paths("a.csv", *ROWS)
    failed = build_graph(ledger, worker=skips_the_second).invoke(given)
    assert actions(failed) == ["unverified 10.00", "undecided 20.00"]
    assert actions(build_graph(ledger).invoke(given)) == ["pay 10.00", "hold 20.00"]


def test_unknown_columns_reach_the_checks_and_the_model(monkeypatch):
    def closed_site(invoice, context):
        if invoice.other_columns.get("Site") == "Old mill":
            yield checks.review("closed_site", "That site has closed.")

    seen = []
    record = tool_call("record_decision", decision="review", reason="The site.")
    replies = by_turn(tool_call("read_invoice"), record, DONE, "Done.")

    def script(messages):
        seen.extend(message.text for message in messages if message.type == "tool")
        return replies(messages)

    monkeypatch.setattr(checks, "CHECKS", [closed_site])
    graph = build_graph(Ledger("l.db"), model=ScriptedModel(script=script))
    final = graph.invoke(paths("a.csv", f"{HEADER},Site", "A,1,2024-01-01,10,Old mill"))
    assert final["invoices"][0]["findings"][0]["rule"] == "closed_site"
    assert "Old mill" in seen[0]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def ledger(request):
    location = request.getfixturevalue("postgres") if request.param == "postgres" else "l.db"
    with closing(Ledger(location)) as opened:
        yield opened


def test_batches_at_once_pay_one_bill_once(ledger):
    graph = build_graph(ledger)
    inputs = [paths(f"{n}.csv", HEADER, f"A,1,2024-01-0{n % 2 + 1},10") for n in range(4)]
    together = threading.Barrier(len(inputs))

    def batch(given):
        together.wait()
        return graph.invoke(given)

    with ThreadPoolExecutor(len(inputs)) as pool:
        finals = list(pool.map(batch, inputs))
    assert all(final["verification"]["passed"] for final in finals)
    assert [action for final in finals for action in actions(final)].count("pay 10.00") == 1


def test_a_batch_that_broke_off_is_compared_with_what_came_meanwhile(ledger, thread):
    honest = RulesWorker(ledger, Policy())
    outages = [LedgerUnavailable("The ledger is away.")]

    def worker(state):
        if outages and state["current_task"].endswith(":3"):
            raise outages.pop()
        return honest(state)

    graph = build_graph(ledger, worker=worker, repeatable=True, checkpointer=InMemorySaver())
    with pytest.raises(LedgerUnavailable):
        graph.invoke(paths("a.csv", *ROWS[:2], "C,3,2024-01-01,30"), thread)
    other = build_graph(ledger).invoke(paths("b.csv", HEADER, "C,3,2024-01-02,30"))
    assert actions(other) == ["pay 30.00"]
    assert actions(graph.invoke(None, thread)) == ["pay 10.00", "hold 30.00"]


def test_the_graph_gives_up_on_a_ledger_that_stays_in_use(run, monkeypatch):
    monkeypatch.setattr(locking, "WAIT_SECONDS", 0.1)
    with exclusive(Ledger("l.db")), pytest.raises(CannotRun, match="Another run is using"):
        run(build_graph(Ledger("l.db")), paths("a.csv", *ROWS))
