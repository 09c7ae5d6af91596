"""One agent and one job under each of the three things that send effects."""

import pytest
from langchain.agents import create_agent
from langgraph.types import Command

from copilot_tools import Report, Task, effect, effect_key, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, tool_call

HOSTS = ["workers", "middleware", "wrapper"]
on_each_host = pytest.mark.parametrize("host", HOSTS)
on_task_hosts = pytest.mark.parametrize("host", HOSTS[:2])
THREAD = {"configurable": {"thread_id": "one"}}


class Killed(BaseException):
    """Ends a run as the death of its process would, with nothing handled on the way."""


class Outside:
    """A bank and a mail server. Each of `troubles` is raised, or called, for one request."""

    def __init__(self):
        self.sent = []
        self.keys = []
        self.troubles = {"pay": [], "mail": []}

        @effect(idempotent=True)
        def pay(customer: int, cents: int) -> str:
            """Pay a customer."""
            return self._request("pay", customer, cents)

        @effect
        def mail(to: str) -> str:
            """Send an email."""
            return self._request("mail", to)

        self.pay, self.mail = self.effects = [pay, mail]

    def _request(self, name, *args):
        self.keys.append(effect_key())
        trouble = self.troubles[name].pop(0) if self.troubles[name] else None
        if not isinstance(trouble, ConnectionRefusedError):
            self.sent.append((name, *args))
        if isinstance(trouble, BaseException):
            raise trouble
        return trouble() if trouble else f"{name} ok"


def pay(customer=1, cents=500):
    return tool_call("pay", customer=customer, cents=cents)


def mail(to="ann"):
    return tool_call("mail", to=to)


def calls(**tables):
    return {"<effects>": tables}


class Job:
    def __init__(self, host, script, effects, tools=None, *, saver=None, changes=None, **options):
        self.host = host
        self.prompts = []
        replies = iter(script)

        def reply(messages):
            self.prompts.append(messages)
            found = next(replies)
            if isinstance(found, BaseException):
                raise found
            return found

        model = ScriptedModel(script=reply)
        tools = effects if tools is None else tools
        options["effects"] = effects
        self.input = {"messages": "Go.", "tasks": [Task("Refund", id="t", changes=changes)]}
        if host == "workers":
            self.graph = task_workers(create_agent(model, tools), checkpointer=saver, **options)
        elif host == "middleware":
            middleware = [TaskQueueMiddleware(**options)]
            self.graph = create_agent(model, tools, middleware=middleware, checkpointer=saver)
        else:
            options.pop("repeatable", None)
            repairs = options.pop("max_attempts", 3) - 1
            options = {"on_failure": "repair", "max_repairs": repairs, "changes": changes} | options
            agent = create_agent(model, tools, checkpointer=saver)
            self.graph = with_verification(agent, **options)
            del self.input["tasks"]

    def start(self, run=lambda graph, *args: graph.invoke(*args)):
        self.state = run(self.graph, self.input, THREAD)
        return self

    def resume(self, answer=None):
        self.state = self.graph.invoke(answer and Command(resume=answer), THREAD)
        return self

    @property
    def is_done(self):
        if self.host == "wrapper":
            return self.state["verification"]["passed"]
        return self.state["tasks"][0]["status"] == "done"

    @property
    def effects(self):
        holder = self.state["verification"] if self.host == "wrapper" else self.state["tasks"][0]
        return holder.get("effects", [])

    @property
    def statuses(self):
        return [call["status"] for call in self.effects]

    @property
    def result(self):
        if self.host == "wrapper":
            return str(Report.from_dict(self.state["verification"]))
        return self.state["tasks"][0]["result"]

    @property
    def shown_to_model(self):
        return "\n".join(message.text for prompt in self.prompts for message in prompt)
