"""The providers' real clients, against loopback servers that enforce the providers' rules."""

import hashlib
import json
from typing import get_args

import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import BlockedReason, FinishReason
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from copilot_tools import (
    TaskState,
    make_handoff_tool,
    task_lists,
    task_management_tool,
    task_workers,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from tests.helpers import DONE, NEXT, chain, lists
from tests.servers import http_server


def ok(body):
    return 200, json.dumps(body).encode()


def claude(url, **options):
    return ChatAnthropic(model="claude", base_url=url, api_key="unused", max_retries=0, **options)


def claude_reply(content, reason):
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = {"id": "m", "type": "message", "role": "assistant", "model": "claude", "usage": usage}
    return {**reply, "content": content, "stop_reason": reason}


def gemini(url):
    return ChatGoogleGenerativeAI(model="gemini", base_url=url, api_key="unused", max_retries=0)


def gemini_reply(reason, part=None):
    content = {"role": "model", "parts": [part or {"text": "Well"}]}
    return {"candidates": [{"content": content, "finishReason": reason}]}


def chat(url, **options):
    return ChatOpenAI(model="x", base_url=url, api_key="unused", max_retries=0, **options)


def chat_reply(reason, **fields):
    message = {"role": "assistant", "content": "Well", **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": reason}]}


def responses(url):
    return chat(url, use_responses_api=True)


def responses_reply(status, reason=None, part=None):
    part = part or {"type": "output_text", "text": "Well", "annotations": []}
    output = [{"type": "message", "id": "m", "role": "assistant", "content": [part]}]
    details = reason and {"reason": reason}
    return {"id": "r", "status": status, "output": output, "incomplete_details": details}


def attempts(model, body):
    """0 for a task that is done, 1 for one that failed at once, and 2 for one tried again."""
    requests = []
    with http_server(lambda *_: requests.append(1) or ok(body)) as url:
        final = task_workers(create_agent(model(url)), max_attempts=2).invoke({"tasks": ["a"]})
    return 0 if task_lists(final)["done_tasks"] else len(requests)


@pytest.mark.parametrize("reason", get_args(BetaStopReason))
def test_every_stop_reason_of_anthropic(reason):
    expected = {"end_turn": 0, "stop_sequence": 0, "tool_use": 0, "refusal": 1}.get(reason, 2)
    assert attempts(claude, claude_reply([{"type": "text", "text": "Well"}], reason)) == expected


@pytest.mark.parametrize("reason", [reason.name for reason in FinishReason])
def test_every_finish_reason_of_google(reason):
    found = attempts(gemini, gemini_reply(reason))
    assert (found == 0) == (reason in ("STOP", "FINISH_REASON_UNSPECIFIED"))
    assert found == {"SAFETY": 1, "RECITATION": 1, "MAX_TOKENS": 2, "OTHER": 2}.get(reason, found)


@pytest.mark.parametrize("reason", [reason.name for reason in BlockedReason][1:])
def test_a_prompt_that_google_blocks(reason):
    assert attempts(gemini, {"promptFeedback": {"blockReason": reason}}) == 1


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        (chat, chat_reply("stop"), 0),
        (chat, chat_reply("eos"), 0),
        (chat, chat_reply("length"), 2),
        (chat, chat_reply("content_filter"), 1),
        (chat, chat_reply("stop", content=None, refusal="No."), 1),
        (responses, responses_reply("completed"), 0),
        (responses, responses_reply("incomplete", "max_output_tokens"), 2),
        (responses, responses_reply("incomplete", "reasoning_deadline_exceeded"), 2),
        (responses, responses_reply("incomplete", "content_filter"), 1),
        (responses, responses_reply("completed", part={"type": "refusal", "refusal": "No."}), 1),
    ],
)
def test_the_endings_of_openai(model, body, expected):
    assert attempts(model, body) == expected


class StrictClaude:
    """Signs each thinking block with all that came before it, and refuses one that has moved."""

    def __init__(self, *script):
        self.script, self.problems, self.blocks_sent_back = iter(script), [], []

    @staticmethod
    def signature(request, before):
        prefix = [request.get("system"), request.get("tools"), request["messages"][:before]]
        return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()

    def __call__(self, _, body):
        request = json.loads(body)
        messages = request["messages"]
        blocks = [[] if isinstance(m["content"], str) else m["content"] for m in messages]
        signed = [(n, b) for n, some in enumerate(blocks) for b in some if b["type"] == "thinking"]
        self.blocks_sent_back.append(len(signed))
        if any(block["signature"] != self.signature(request, n) for n, block in signed):
            self.problems.append("a thinking block is bound to a different conversation")
        if messages[-1]["role"] != "user":
            self.problems.append("the prompt ends on the assistant")
        in_tool_loop = blocks[-1] and blocks[-1][-1]["type"] == "tool_result"
        if in_tool_loop and blocks[-2][0]["type"] != "thinking":
            self.problems.append("a tool loop goes on without its thinking")
        thought = {"type": "thinking", "thinking": "Hm."}
        thought["signature"] = self.signature(request, len(messages))
        reply = next(self.script)
        if isinstance(reply, str):
            return ok(claude_reply([thought, {"type": "text", "text": reply}], "end_turn"))
        call = {
            "id": f"c{len(self.blocks_sent_back)}",
            "name": reply["name"],
            "input": reply["args"],
        }
        return ok(claude_reply([thought, {"type": "tool_use", **call}], "tool_use"))


def look(order: str) -> str:
    """Look an order up."""
    return "It is paid."


@pytest.mark.parametrize("version", ["v0", "v1"])
@pytest.mark.parametrize("auto", [False, True])
def test_folding_keeps_thinking_valid(version, auto):
    aside = [] if auto else [tool_call("look", order="between tasks"), NEXT]
    server = StrictClaude(NEXT, *[tool_call("look", order="A17"), DONE, *aside] * 20, "end")
    with http_server(server) as url:
        queue = TaskQueueMiddleware(fold_finished=True, auto_advance=auto)
        agent = create_agent(claude(url, output_version=version), [look], middleware=[queue])
        final = agent.invoke({"messages": "Go.", "tasks": [f"t{n}" for n in range(20)]})
    assert server.problems == [] and len(task_lists(final)["done_tasks"]) == 20
    assert 0 < max(server.blocks_sent_back) < 20


def test_naming_the_current_task_after_a_trim_keeps_thinking_valid():
    @wrap_model_call
    def trim_once(request, handler):
        kept = request.messages
        return handler(request.override(messages=kept[:1] + kept[3:] if len(kept) > 4 else kept))

    server = StrictClaude(NEXT, *[tool_call("look", order="A17")] * 3, DONE, "end")
    with http_server(server) as url:
        agent = create_agent(claude(url), [look], middleware=[trim_once, TaskQueueMiddleware()])
        agent.invoke({"messages": "Go.", "tasks": ["alpha"]})
    assert not any("bound" in problem for problem in server.problems)


@pytest.mark.parametrize("with_middleware", [False, True])
def test_a_handoff_keeps_thinking_valid(with_middleware):
    server = StrictClaude(NEXT, tool_call("transfer_to_bob"), DONE, "end")
    with http_server(server) as url:

        def member(name, *tools):
            queue = (
                {"middleware": [TaskQueueMiddleware()]}
                if with_middleware
                else {"state_schema": TaskState}
            )
            tools = [*tools, *[task_management_tool] * (not with_middleware)]
            return create_agent(
                claude(url), tools, system_prompt=f"You are {name}.", name=name, **queue
            )

        builder = StateGraph(TaskState).add_node(member("ann", make_handoff_tool("bob")))
        graph = builder.add_node(member("bob")).add_edge(START, "ann").compile()
        final = graph.invoke({"messages": "Go.", "tasks": ["a"]})
    assert server.problems == [] and task_lists(final) == lists(done="a")


def test_agents_in_sequence_get_valid_prompts():
    server = StrictClaude("Planned.", "Reported.", "Reported again.")
    with http_server(server) as url:
        first, second = (
            create_agent(claude(url), system_prompt=name, middleware=[TaskQueueMiddleware()])
            for name in ("Plan.", "Report.")
        )
        chain(TaskState, first, task_workers(print), second, second).invoke({"messages": "Go."})
    assert server.problems == [] and server.blocks_sent_back == [0, 0, 1]


CUT_CALL = {
    claude: claude_reply(
        [{"type": "tool_use", "id": "c", "name": "look", "input": {"order": "A"}}], "max_tokens"
    ),
    chat: chat_reply(
        "length",
        tool_calls=[
            {
                "id": "c",
                "type": "function",
                "function": {"name": "look", "arguments": '{"order": "A"}'},
            }
        ],
    ),
    gemini: gemini_reply("MAX_TOKENS", {"functionCall": {"name": "look", "args": {"order": "A"}}}),
}


@pytest.mark.parametrize("model", CUT_CALL)
def test_after_a_call_that_was_cut_off_each_result_still_has_its_call(model):
    requests = []
    with http_server(
        lambda _, body: requests.append(json.loads(body)) or ok(CUT_CALL[model])
    ) as url:
        agent = create_agent(model(url), [look], middleware=[TaskQueueMiddleware(max_reminders=1)])
        agent.invoke({"messages": "Go."})
    sent = requests[1].get("messages") or requests[1]["contents"]
    text = json.dumps(sent)
    calls = sum(map(text.count, ['"type": "tool_use"', '"type": "function"', '"functionCall"']))
    results = sum(map(text.count, ['"tool_result"', '"role": "tool"', '"functionResponse"']))
    assert calls == results and "It is paid" not in text and sent[-1]["role"] == "user"
    assert all(message.get("parts") != [] for message in sent)
