"""A death at each use of the checkpointer, and at each request, under each host."""

import asyncio
from itertools import count

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from copilot_tools import Task, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.scheduler import lease
from copilot_tools.testing import ScriptedModel
from tests.attempts.effects.hosts import THREAD, Killed, Outside, calls, mail, on_each_host, pay

CHANGES = calls(pay=[{"customer": 1, "cents": 500}], mail=[{"to": "ann"}])
PAID, MAILED = ("pay", 1, 500), ("mail", "ann")


def reply(messages):
    """First it pays the wrong customer. It is right once it has been told of that."""
    told = [n for n, message in enumerate(messages) if "FAILED" in message.text]
    since = messages[told[-1] :] if told else messages
    script = [pay(1 if told else 2), mail(), "Done."]
    return script[sum(message.type == "tool" for message in since)]


def build(host, outside, saver):
    model = ScriptedModel(script=reply)
    effects = outside.effects
    job = {"messages": "Go.", "tasks": [Task("Refund", changes=CHANGES)]}
    if host == "workers":
        return task_workers(create_agent(model, effects), effects=effects, checkpointer=saver), job
    if host == "middleware":
        middleware = [TaskQueueMiddleware(effects=effects)]
        return create_agent(model, effects, middleware=middleware, checkpointer=saver), job
    agent = create_agent(model, effects, checkpointer=saver)
    return with_verification(agent, effects=effects, changes=CHANGES, on_failure="repair"), job


def listed(host, state):
    if host == "wrapper":
        return state["verification"]["passed"], state["verification"]["effects"]
    return state["tasks"][0]["status"] == "done", state["tasks"][0]["effects"]


@pytest.mark.slow
@on_each_host
def test_no_death_sends_a_wrong_call_or_an_email_twice(host):
    unknown = 0
    for point in count(1):
        outside = Outside()
        saver = InMemorySaver()
        steps = count(1)
        dies_at = [point]

        def mortal(function, steps=steps, dies_at=dies_at):
            def run(*args, **kwargs):
                if dies_at and next(steps) >= dies_at[0]:  # and so does all that follows
                    raise Killed
                return function(*args, **kwargs)

            return run

        saver.put = mortal(saver.put)
        saver.put_writes = mortal(saver.put_writes)
        saver.get_tuple = mortal(saver.get_tuple)
        outside._request = mortal(outside._request)
        graph, job = build(host, outside, saver)
        try:
            graph.invoke(job, THREAD)
            break
        except Killed:
            dies_at.clear()
            lease._held_here.clear()
        state = graph.invoke(None if saver.get_tuple(THREAD) else job, THREAD)
        is_done, effects = listed(host, state)
        assert set(outside.sent) <= {PAID, MAILED} and outside.sent.count(MAILED) <= 1, point
        assert len(set(outside.keys)) == len(set(outside.sent)), point
        assert [call["status"] for call in effects] == ["sent", "sent" if is_done else "unknown"]
        assert PAID in outside.sent and (MAILED in outside.sent or not is_done), point
        unknown += not is_done
    assert point > 25 and 1 <= unknown <= 3


@on_each_host
def test_an_async_checkpointer_holds_calls_too(host, outside, tmp_path):
    async def main():
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "c.db")) as saver:
            graph, job = build(host, outside, saver)
            return await graph.ainvoke(job, THREAD)

    assert listed(host, asyncio.run(main()))[0] and outside.sent == [PAID, MAILED]
