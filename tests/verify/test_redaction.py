"""A redacted value is in nothing that we write."""

import base64
import json
import re
import zlib

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import (
    Task,
    TaskState,
    run_trials,
    task_workers,
    verify_state,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import task_call, tool_call
from copilot_tools.verify import NewRecords, OneOf, replay
from tests.helpers import NEXT, agent, answers, chain

CARD = "4111111111111111"
REDACT = {"redact": ["**.card"]}


def orders():
    return {"A17": {"status": "paid", "card": CARD, "note": ""}}


def everything_stored(saver):
    """All checkpoints and writes as text, with our compressed snapshots opened."""
    text = repr([(saved.checkpoint, saved.pending_writes) for saved in saver.list(None)])
    packed = re.findall(r"'(eA[A-Za-z0-9+/=]{20,})'", text)
    assert packed
    return text + "".join(zlib.decompress(base64.b64decode(part)).decode() for part in packed)


def moves_the_card(world):
    world["A17"] |= {"note": f"was {CARD}", "card": None}
    return "Done."


def raises(world):
    raise ValueError(f"Card {CARD} was declined.")


@pytest.mark.parametrize("work", [moves_the_card, raises, lambda _: f"Charged {CARD}."])
@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("given_to", ["wrapper", "both"])
def test_workers(thread, work, concurrency, given_to):
    world, saver = orders(), InMemorySaver()
    options = {
        "concurrency": concurrency,
        "checkpointer": saver,
        **(REDACT if given_to == "both" else {}),
    }
    graph = with_verification(
        task_workers(lambda _: work(world), world=world, **options), world=world, **REDACT
    )
    job = {"tasks": [Task("a", changes={"A17": {"card": None}})]}
    events = list(graph.stream(job, thread, stream_mode=["custom", "values"], subgraphs=True))
    assert "[redacted]" in str(graph.get_state(thread).values["verification"])
    assert CARD not in repr(events) + everything_stored(saver)


def test_a_workers_result_and_exception():
    for work in (raises, lambda _: f"Charged {CARD}."):
        (task,) = task_workers(work, world=orders(), **REDACT).invoke({"tasks": ["a"]})["tasks"]
        assert "[redacted]" in task["result"] and CARD not in task["result"]


def test_an_agents_replies_notes_and_repair_requests():
    world = orders()

    def move() -> str:
        """Move the card."""
        return moves_the_card(world)

    notes = [task_call("mark_done"), task_call("mark_failed", note=f"{CARD} is lost.")]
    script = [NEXT, tool_call("move"), *notes, f"I moved {CARD}.", "."]
    inner = agent(script, [move], None, middleware=[TaskQueueMiddleware(world=world)])
    graph = with_verification(inner, world=world, on_failure="repair", max_repairs=1, **REDACT)
    final = graph.invoke({"messages": "Go.", "tasks": [Task("a", changes={})]})
    ours = [m.text for m in final["messages"] if m.type != "ai"]
    assert CARD not in json.dumps([ours, final["tasks"], final["verification"]])
    assert "A17" in answers(final)[2].text and final["messages"][-2].name == "verification"


@pytest.mark.parametrize(
    ("new", "passed"),
    [(CARD, True), ("4111111111111112", False), (int(CARD), False), (None, False)],
)
def test_a_redacted_value_is_still_compared(new, passed):
    world = {"list": [orders()]}

    def work(_):
        world["list"][0]["A17"]["card"] = new
        world["list"].insert(0, "first")

    changes = lambda _: {"list": ["first", orders()]}  # noqa: E731
    graph = with_verification(chain(TaskState, work), world=world, changes=changes, **REDACT)
    assert graph.invoke({"messages": []})["verification"]["passed"] is passed


@pytest.mark.parametrize(
    "options",
    [
        {"changes": {"u": NewRecords({"card": CARD})}},
        {"changes": {"u": {0: OneOf({"card": CARD}, None)}}},
        {"unordered": {"u": "card"}},
    ],
)
def test_matchers_and_keys_in_a_report(options):
    start, final = ({"u": [{"card": CARD, "n": n}]} for n in (1, 2))
    report = verify_state(start=start, final=final, **options, **REDACT)
    assert not report.passed and CARD not in f"{report} {report.to_html()} {report.to_dict()}"


def test_replay_and_trials():
    make_tools = lambda world: [lambda: raises(world)]  # noqa: E731
    report = replay([tool_call("<lambda>")], world=orders(), make_tools=make_tools, **REDACT)
    trials = run_trials(
        lambda _: chain(TaskState, raises), {"messages": []}, k=1, world=orders(), **REDACT
    )
    for each in (report, *trials.reports):
        assert "Card [redacted] was declined" in str(each)


def test_a_pattern_that_matches_nothing_is_pointed_out_and_a_slip_is_refused():
    report = verify_state(start=orders(), final={}, redact=["**.iban"])
    assert "The redact rule '**.iban' matched nothing." in report.warnings
    with pytest.raises(ValueError, match=r"'card' matches nothing, and nearly names A17\.card"):
        verify_state(start=orders(), final={}, redact=["card"])


def test_a_value_is_hidden_as_json_spells_it_too():
    world = {"card": 'pä"ssword'}
    (task,) = task_workers(lambda _: world, world=world, **REDACT).invoke({"tasks": ["a"]})["tasks"]
    report = verify_state(start=world, final={**world, "log": json.dumps(world)}, **REDACT)
    assert "ssword" not in task["result"] + str(report)


def test_a_redact_rule_for_what_is_not_compared_is_warned_of():
    graph = with_verification(agent(["Hello."]), changes={"paid": 1}, redact=["messages"])
    warnings = graph.invoke({"messages": "Go."})["verification"]["warnings"]
    assert "The redact rule 'messages' matched nothing." in warnings
