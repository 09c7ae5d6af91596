"""Every kind of function and tool can be an effect, and gets back the arguments it was given."""

import asyncio
import inspect
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Annotated

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, Tool, tool
from langgraph.prebuilt import ToolRuntime
from pydantic import AfterValidator, BaseModel, Field

from copilot_tools import (
    Outcome,
    SetupError,
    Task,
    effect,
    effect_key,
    get_current_task,
    task_workers,
)
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, Forbid, Where
from tests.attempts.effects.hosts import Job, calls, on_each_host
from tests.helpers import statuses, wait_until
from tests.run_modes import RUN_MODES, sync_and_async
from tests.servers import free_port


def send(declared, *args, **kwargs):
    workers = task_workers(lambda _: declared(*args, **kwargs), effects=[declared], max_attempts=1)
    return workers.invoke({"tasks": ["Send"]})["tasks"][0]


def kinds(got):
    def post(n: int) -> str:
        """Post."""
        got.append(n)
        return "Posted."

    async def apost(n: int) -> str:
        """Post."""
        await asyncio.sleep(0)
        return post(n)

    class Post(BaseTool):
        name: str = "post"
        description: str = "Post."

        def _run(self, n: int) -> str:
            return post(n)

    def with_outcome(n: int) -> Outcome:
        """Post."""
        return Outcome("done", post(n))

    apost.__name__ = with_outcome.__name__ = "post"
    return {
        "function": effect(post),
        "async function": effect(apost),
        "tool of an effect": tool(effect(post)),
        "tool": effect(tool(post)),
        "async tool": effect(tool(apost)),
        "subclass": effect(Post()),
        "outcome tool": effect(outcome_tool(with_outcome)),
    }


@sync_and_async
@pytest.mark.parametrize("kind", kinds([]))
def test_each_kind_is_held_and_then_sent(kind, run):
    got = []
    post = kinds(got)[kind]
    if kind == "async function":  # LangChain makes a tool of it that has no sync form
        run = RUN_MODES["ainvoke"]
    script = [tool_call("post", n="1"), "Done.", tool_call("post", n="2"), "Done."]
    job = Job("workers", script, [post], changes=calls(post=[{"n": 2}])).start(run)
    assert got == [2] and "Posted." in job.effects[0]["result"]


@sync_and_async
def test_an_async_effect_meets_only_one_event_loop(run):
    loops = set()

    @effect
    async def post():
        loops.add(asyncio.get_running_loop())

    async def worker(state):
        await post()

    run(task_workers(worker, effects=[post], concurrency=3), {"tasks": list("abc")})
    assert len(loops) == 1


def test_a_function_keeps_its_signature_and_gets_every_kind_of_argument():
    got = []
    client = object()

    def post(a, /, b, *more, c=3, using=client, **rest):
        """Post."""
        got.append((a, b, more, c, using, rest))

    held = effect(post)
    assert (inspect.signature(held), held.__doc__) == (inspect.signature(post), "Post.")
    (record,) = send(held, 1, 2, 7, 8, d=4)["effects"]
    assert record["args"] == {"a": 1, "b": 2, "more": [7, 8], "c": 3, "d": 4}
    assert got == [(1, 2, (7, 8), 3, client, {"d": 4})]


class Currency(Enum):
    EUR = "eur"


@dataclass
class Line:
    cents: Decimal
    due: date


class Order(BaseModel):
    number: int = Field(alias="orderNumber")
    lines: list[Line]


def test_objects_come_back_as_their_annotations_say_and_as_they_were_when_called():
    got = []

    @effect
    def post(order: Order, currency: Currency, pair: tuple[int, int], tags: set[str], notes: list):
        got.append((order, currency, pair, tags, notes))

    order = Order(orderNumber=1, lines=[Line(Decimal("19.90"), date(2026, 1, 2))])
    notes = ["checked"]

    def worker(state):
        post(order, Currency.EUR, (1, 2), {"a"}, notes)
        notes.append("too late")

    task_workers(worker, effects=[post]).invoke({"tasks": ["Post"]})
    assert got == [(order, Currency.EUR, (1, 2), {"a"}, ["checked"])]


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    parts: list["Patch"] = []


def test_a_field_that_was_not_set_stays_so():
    @effect
    def patch(change: Patch):
        return change.model_dump(exclude_unset=True)

    (record,) = send(patch, Patch(name="A", parts=[Patch(email=None)]))["effects"]
    assert record["result"] == {"name": "A", "parts": [{"email": None}]}


def test_two_arguments_of_one_name_are_refused():
    @effect
    def post(a, /, **rest): ...

    with pytest.raises(SetupError, match="two arguments named 'a'"):
        send(post, 1, a=2)


LEAF = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.uuids(),
)
DATA = st.recursive(
    LEAF,
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@settings(max_examples=60)
@given(DATA)
def test_data_is_sent_exactly_as_it_was_given(value):
    got = []

    @effect
    def post(value):
        got.append(value)

    assert send(post, value)["status"] == "done"
    assert repr(got) == repr([value])


@pytest.mark.parametrize("value", [httpx.Headers(), Line(Decimal(1), date.min), print, {1}])
def test_an_argument_that_would_not_come_back_is_refused_by_name(value):
    @effect
    def post(value): ...

    with pytest.raises(SetupError, match="argument 'value' of post"):
        send(post, value)


def test_an_argument_that_is_too_deep_goes_back_to_the_worker():
    @effect
    def post(value): ...

    value = []
    value.append(value)
    assert "90 levels deep" in send(post, value)["result"]


def test_a_tools_validator_runs_once_and_what_belongs_to_the_run_is_supplied_anew():
    got = []

    @effect
    @tool
    def post(
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)],
        config: RunnableConfig,
        call_id: Annotated[str, InjectedToolCallId],
    ) -> None:
        """Post."""
        got.append((cents, config["configurable"]["thread_id"], call_id == effect_key()))

    job = Job("workers", [tool_call("post", cents=5), "Done."], [post]).start()
    assert job.effects[0]["args"] == {"cents": 500}
    assert got == [(500, "one", True)]


def test_a_tool_of_one_text_is_an_effect():
    got = []
    post = effect(Tool("post", got.append, "Post."))
    task_workers(lambda _: post.invoke("hello"), effects=[post]).invoke({"tasks": ["Post"]})
    assert got == ["hello"]


def with_runtime(runtime: ToolRuntime): ...


def generator():
    yield


@pytest.mark.parametrize(
    "target, message",
    [
        (with_runtime, "ToolRuntime"),
        (generator, "yield"),
        (lambda: None, "has a name"),
        (partial(print), "has a name"),
        (effect(generator.__call__), "an effect already"),
    ],
)
def test_what_cannot_be_an_effect_is_refused(target, message):
    with pytest.raises(TypeError, match=message):
        effect(target)


SENT = []


@effect
def remote_mail(to: str) -> None:
    SENT.append(to)


def remote_worker(state):
    remote_mail(get_current_task()["data"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_a_worker_on_an_executor_is_judged_there_and_its_calls_are_sent_here(kind, saver, thread):
    from distributed import Client

    SENT.clear()
    if kind == "dask":
        manager = Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    else:
        manager = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with manager as pool:
        executor = pool.get_executor(pure=False) if kind == "dask" else pool
        rules = [Allow(remote_mail, to={"to": "ann"}), Ask(remote_mail, to={"to": "boss"})]
        options = {"effects": [remote_mail], "rules": rules, "checkpointer": saver}
        workers = task_workers(remote_worker, executor=executor, **options)
        tasks = [Task(name, data=name) for name in ("ann", "bob", "boss")]
        state = workers.invoke({"tasks": tasks}, thread)
    assert statuses(state) == {"ann": "done", "bob": "failed", "boss": "current"}
    assert "Broken rule" in state["tasks"][1]["result"] and SENT == ["ann"]


def test_a_rule_that_cannot_reach_another_process_is_refused():
    rules = [Allow(remote_mail, to={"to": Where(lambda _: True)})]
    with ProcessPoolExecutor(1) as pool, pytest.raises(TypeError, match="module-level"):
        task_workers(remote_worker, executor=pool, effects=[remote_mail], rules=rules)


MCP_SERVER = """
import sys
from mcp.server.fastmcp import FastMCP

server = FastMCP(host="127.0.0.1", port=int(sys.argv[1]), log_level="ERROR")

@server.tool()
def mail(to: str, copies: int = 1) -> str:
    "Send an email."
    with open(sys.argv[2], "a") as file:
        print(to, file=file)
    if to == "nobody":
        raise ValueError("The mailbox is full.")
    return f"Mailed {to}."

server.run("streamable-http")
"""


@pytest.fixture(scope="module")
def mcp_server(tmp_path_factory):
    from langchain_mcp_adapters.client import MultiServerMCPClient

    port = free_port()
    log = tmp_path_factory.mktemp("mcp") / "sent"
    url = f"http://127.0.0.1:{port}/mcp"
    client = MultiServerMCPClient({"post": {"transport": "streamable_http", "url": url}})
    tools = []

    def is_up():
        with suppress(ExceptionGroup):
            tools.extend(asyncio.run(client.get_tools()))
        return tools

    with subprocess.Popen([sys.executable, "-c", MCP_SERVER, str(port), log]) as process:
        try:
            wait_until(is_up)
            yield effect(tools[0]), log
        finally:
            process.kill()


@pytest.mark.slow
class TestMcp:
    @on_each_host
    @sync_and_async
    def test_it_is_held_and_then_sent(self, mcp_server, host, run):
        mail, log = mcp_server
        log.write_text("")
        script = [tool_call("mail", to=7), tool_call("mail", to="bob"), "Done."]
        script += [tool_call("mail", to="ann"), "Done."]
        job = Job(host, script, [mail], changes=calls(mail=[{"to": "ann", "copies": 1}]))
        assert job.start(run).effects[0]["result"] == "Mailed ann."
        assert log.read_text() == "ann\n"
        assert "7 is not of type 'string'" in job.shown_to_model

    def test_its_error_is_not_taken_for_success(self, mcp_server):
        mail, log = mcp_server
        log.write_text("")
        job = Job("workers", [tool_call("mail", to="nobody"), "Done."], [mail]).start()
        assert job.statuses == ["unknown"] and "mailbox is full" in job.result
        assert log.read_text() == "nobody\n"

    def test_a_server_that_is_down_has_got_nothing(self, mcp_server):
        from langchain_mcp_adapters.tools import convert_mcp_tool_to_langchain_tool
        from mcp.types import Tool as Described

        connection = {"transport": "streamable_http", "url": f"http://127.0.0.1:{free_port()}/mcp"}
        described = Described(name="mail", inputSchema=mcp_server[0].args_schema)
        mail = effect(convert_mcp_tool_to_langchain_tool(None, described, connection=connection))
        job = Job("workers", [tool_call("mail", to="ann"), "Done."], [mail]).start()
        assert job.statuses == ["failed"]

    def test_a_rule_knows_its_arguments(self, mcp_server):
        with pytest.raises(SetupError, match="'cc' is no argument"):
            task_workers(print, effects=[mcp_server[0]], rules=[Forbid("<effects>.mail.*.cc")])
