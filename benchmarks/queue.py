"""What a queue costs: model calls, prompt characters, checkpoint bytes and time.

The model is scripted, and does the least that each design allows. Titles are 40 characters.
"""

import json
import operator
import sys
from functools import partial
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, Send
from typing_extensions import TypedDict

from copilot_tools import TaskState, task_lists, task_management_tool, task_workers
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call

from .common import THREAD, header, row, saver, seconds, stored_bytes

GO = {"messages": "Work the queue."}


class Meter:
    """Counts message text and call arguments, with the system prompt and without tool schemas.

    A message is uncached unless an earlier prompt began with the same messages up to it.
    """

    calls = characters = uncached = 0

    def __init__(self):
        self.seen = set()

    def model(self, reply):
        def script(messages):
            self.calls += 1
            prefix = None
            for message in messages:
                arguments = [json.dumps(c["args"]) for c in getattr(message, "tool_calls", ())]
                size = len(message.text) + sum(map(len, arguments))
                prefix = hash((prefix, message.text, *arguments))
                self.characters += size
                self.uncached += 0 if prefix in self.seen else size
                self.seen.add(prefix)
            return reply(messages)

        return ScriptedModel(script=script)

    def playing(self, replies):
        remaining = iter([*replies, "Done."])
        return self.model(lambda _: next(remaining))


class Lists(AgentState):
    pending: list[str]
    current: str | None
    done: list[str]


@tool("task_management_tool")
def three_lists(
    mode: str,
    state: Annotated[dict, InjectedState],
    call_id: Annotated[str, InjectedToolCallId],
    new_tasks: list[str] | None = None,
) -> Command:
    """The obvious design: three plain lists, rewritten on each call."""
    pending, current = state.get("pending", []), state.get("current")
    if mode == "add_tasks":
        update, text = {"pending": pending + new_tasks}, f"Added {len(new_tasks)} tasks."
    elif mode == "get_next":
        update, text = {"pending": pending[1:], "current": pending[0]}, f"Next task: {pending[0]}"
    else:
        update, text = {"done": [*state.get("done", []), current]}, f"Marked as done: {current}"
    return Command(update={**update, "messages": [ToolMessage(text, tool_call_id=call_id)]})


def one_by_one(titles):
    steps = [task_call("get_next"), task_call("mark_done")]
    return [task_call("add_tasks", new_tasks=titles), *steps * len(titles)]


def naive(meter, titles, checkpointer):
    model = meter.playing(one_by_one(titles))
    agent = create_agent(model, [three_lists], state_schema=Lists, checkpointer=checkpointer)
    return agent.invoke(GO, THREAD)["done"]


def write_todos(meter, titles, checkpointer):
    def todos(finished):
        statuses = ["completed"] * finished + ["in_progress"] + ["pending"] * len(titles)
        return [{"content": t, "status": s} for t, s in zip(titles, statuses, strict=False)]

    model = meter.playing(tool_call("write_todos", todos=todos(n)) for n in range(len(titles) + 1))
    agent = create_agent(model, middleware=[TodoListMiddleware()], checkpointer=checkpointer)
    return [t for t in agent.invoke(GO, THREAD)["todos"] if t["status"] == "completed"]


def middleware(meter, titles, checkpointer, *, plans=False, takes=False, **options):
    """With `plans` the model adds the tasks, and with `takes` it asks for each one too."""
    script = [task_call("mark_done")] * len(titles)
    if plans:
        script = [task_call("add_tasks", new_tasks=titles), task_call("get_next"), *script]
    agent = create_agent(
        meter.playing(one_by_one(titles) if takes else script),
        middleware=[TaskQueueMiddleware(**options)],
        checkpointer=checkpointer,
    )
    return task_lists(agent.invoke(GO if plans else GO | {"tasks": titles}, THREAD))["done_tasks"]


def worker(meter):
    model = meter.model(lambda messages: task_call("mark_done") if len(messages) == 1 else "Done.")
    return create_agent(model, [task_management_tool], state_schema=TaskState)


def workers(meter, titles, checkpointer, make=worker):
    graph = task_workers(make(meter), concurrency=4, checkpointer=checkpointer)
    return task_lists(graph.invoke({"tasks": titles}, THREAD))["done_tasks"]


class Fan(TypedDict):
    done: Annotated[list, operator.add]


def send_loop(meter, titles, checkpointer, make=worker):
    agent = make(meter)
    # The worker's tool needs a current task, as it has under task_workers.
    (record,) = task_workers(lambda _: None).invoke({"tasks": ["t"]})["tasks"]

    def work(title):
        task = {**record, "title": title, "status": "current"}
        return {
            "done": task_lists(agent.invoke({"messages": title, "tasks": [task]}))["done_tasks"]
        }

    builder = StateGraph(Fan).add_node(work)
    builder.add_conditional_edges(START, lambda _: [Send("work", title) for title in titles])
    return builder.compile(checkpointer).invoke({}, THREAD | {"max_concurrency": 4})["done"]


DESIGNS = {
    "three plain lists": (naive, [30, 300]),
    "`write_todos`": (write_todos, [30, 100]),
    "`task_workers`": (workers, [30, 300, 3000]),
    "bare `Send` loop, same worker": (send_loop, [30, 300]),
    "middleware, tasks from code": (middleware, [30, 300, 1000]),
    "middleware, tasks that the model plans": (partial(middleware, plans=True), [30, 300]),
    "the same, with a needless `get_next`": (partial(middleware, plans=True, takes=True), [300]),
    "middleware, `fold_finished=False`": (partial(middleware, fold_finished=False), [300]),
}


def measure(design, count):
    meter, done = Meter(), []
    titles = [f"Task {n} ".ljust(40, "x") for n in range(count)]
    with saver() as checkpointer:
        took = seconds(lambda: done.extend(design(meter, titles, checkpointer)))
        assert len(done) == count
        size = stored_bytes(checkpointer)
    return (
        f"{meter.calls:,}",
        f"{meter.characters:,}",
        f"{meter.uncached:,}",
        f"{size / 1e6:.2f}",
        f"{took / count * 1e3:.1f}",
    )


if __name__ == "__main__":
    largest = int(sys.argv[1]) if sys.argv[1:] else 3000
    header(
        "Design",
        "Tasks",
        "Model calls",
        "Prompt characters",
        "Uncached",
        "Checkpoint MB",
        "ms a task",
    )
    for name, (design, counts) in DESIGNS.items():
        for count in (count for count in counts if count <= largest):
            row(name, f"{count:,}", *measure(design, count))
