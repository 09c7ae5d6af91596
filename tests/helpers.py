"""Small graphs and scripts that many tests share."""

import base64
import json
import os
import re
import signal
import time
import zlib
from contextlib import suppress
from itertools import count

from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel

from copilot_tools import TaskState, task_management_tool, verify_state
from copilot_tools.testing import ScriptedModel, task_call
from copilot_tools.verify.expect.encoding import pack, unpack

NEXT, DONE, STATUS = task_call("get_next"), task_call("mark_done"), task_call("status")


class Total(BaseModel):
    cents: int


def statuses(state):
    return {task["title"]: task["status"] for task in state["tasks"]}


def add(*titles):
    return task_call("add_tasks", new_tasks=list(titles))


def lists(pending=(), current=None, done=(), failed=()):
    return {
        "tasks_to_process": list(pending),
        "current_task": current,
        "done_tasks": list(done),
        "failed_tasks": list(failed),
    }


def agent(script, tools=(task_management_tool,), state=TaskState, **options):
    return create_agent(ScriptedModel(script=script), list(tools), state_schema=state, **options)


def tool_node_graph(script, tools=(task_management_tool,), state=TaskState, **options):
    model = ScriptedModel(script=script)

    def think(state):
        messages = state["messages"] if isinstance(state, dict) else state.messages
        return {"messages": [model.invoke(messages)]}

    builder = StateGraph(state).add_node(think).add_node("tools", ToolNode(list(tools)))
    builder.add_edge(START, "think").add_edge("tools", "think")
    return builder.add_conditional_edges("think", tools_condition).compile(**options)


def chain(state, *nodes, **options):
    builder = StateGraph(state).add_sequence([(f"n{i}", node) for i, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(**options)


def by_turn(*replies):
    """A script that follows the conversation, so it can be replayed or shared by workers."""
    return lambda messages: replies[sum(message.type == "ai" for message in messages)]


def answers(state):
    return [message for message in state["messages"] if isinstance(message, ToolMessage)]


def assert_every_call_answered(messages):
    calls = [
        call["id"]
        for message in messages
        if message.type == "ai"
        for call in [*message.tool_calls, *message.invalid_tool_calls]
    ]
    assert sorted(calls) == sorted(m.tool_call_id for m in messages if m.type == "tool")


def found(report):
    """Kinds and paths, from a Report or from a verified state."""
    if isinstance(report, dict):
        return [(d["kind"], tuple(d["path"])) for d in report["verification"]["differences"]]
    return [(d.kind, d.path) for d in report.differences]


def refund_tool(orders):
    @tool
    def refund(order: str) -> str:
        """Refund an order."""
        orders[order]["status"] = "refunded"
        return "ok"

    return refund


def openai_reply(content=None, calls=()):
    """The body of a chat completion, for a loopback server. `calls` are (name, JSON text)."""
    message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{i}", "type": "function", "function": {"name": name, "arguments": text}}
            for i, (name, text) in enumerate(calls)
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return 200, json.dumps(
        {"object": "chat.completion", "model": "x", "choices": [choice]}
    ).encode()


def changes_seen(world, change, **options):
    """The paths that differ after `change`, with the start stored as a graph stores it."""
    start = unpack(pack(world.snapshot()))
    change()
    return [
        d.path for d in verify_state(start=start, final=world.snapshot(), **options).differences
    ]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def dying_at(number, kind):
    """`around(kind, function)`, with a point before and after each call. One kills the process."""
    points = count(1)

    def around(own_kind, function):
        def pass_point():
            if own_kind == kind and next(points) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        def watched(*args, **kwargs):
            pass_point()
            result = function(*args, **kwargs)
            pass_point()
            return result

        return watched

    return around


def write_files(root, files):
    """Write each text under its path. `None` deletes a file."""
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text)


def stored_text(saver):
    """All that an `InMemorySaver` holds, with its compressed snapshots opened."""
    raw = repr([dict(saver.storage), dict(saver.writes), dict(saver.blobs)])
    opened = []
    for packed in set(re.findall(r"eA[A-Za-z0-9+/]{20,}=*", raw)):
        with suppress(ValueError, zlib.error):
            data = base64.b64decode(packed[: len(packed) // 4 * 4])
            opened.append(zlib.decompressobj().decompress(data).decode(errors="replace"))
    return "\n".join([raw, *opened])
