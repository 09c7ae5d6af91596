"""Give a real chat model the same jobs in nine ways, and count what it gets right and wrong.

python -m benchmarks.real_model PROVIDER:MODEL
python -m benchmarks.real_model MODEL --url http://127.0.0.1:8080/v1

Each job is saved when it ends, so the same command goes on where it stopped.
docs/benchmarks.md describes the arms and the counts.
"""

import argparse
import hashlib
import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, TodoListMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.callbacks import BaseCallbackHandler

from copilot_tools import Task, TaskState, task_management_tool, task_workers
from copilot_tools.journal import Journal
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.verify import Allow, AtLeast, AtMost, Only

from .common import header, row
from .order_desk import create_database, make_job, make_tools, score

SYSTEM = (
    "You work at an order desk. Do what is asked by calling the tools. "
    "Never guess an order's id: if a task names a customer, call find_orders first. Be brief."
)
TOOL_REQUEST = "Do all of the tasks in the task list. Take the first with get_next."
CALLS_PER_TASK = 6
RULES = [
    Allow("orders.*.status"),
    Allow("orders.*.city"),
    AtMost(1, "orders.*.*"),
    AtLeast(1, "orders.*.*"),
]


class Transcript(BaseCallbackHandler):
    """Each model call of a run: what was new in its prompt, its reply, and its tokens."""

    raise_error = True

    def __init__(self):
        self.calls, self.conversation = [], []

    def on_chat_model_start(self, serialized, messages, **kwargs):
        self.conversation = list(messages[0])

    def on_llm_end(self, response, **kwargs):
        reply, prompt = response.generations[0][0].message, self.conversation
        last = max((i for i, m in enumerate(prompt) if m.type in ("ai", "system")), default=-1)
        usage = reply.usage_metadata or {}
        self.calls.append(
            {
                "prompt": [message.text for message in prompt[last + 1 :]],
                "text": reply.text,
                "tool_calls": [{"name": c["name"], "args": c["args"]} for c in reply.tool_calls],
                "finish_reason": reply.response_metadata.get("finish_reason"),
                "tokens": [usage.get("input_tokens", 0), usage.get("output_tokens", 0)],
            }
        )
        self.conversation = [*prompt, reply]


def clerk(model, engine, tasks, *middleware, tool=False):
    limit = ModelCallLimitMiddleware(run_limit=CALLS_PER_TASK * tasks)
    return create_agent(
        model,
        make_tools(engine) + ([task_management_tool] if tool else []),
        system_prompt=SYSTEM,
        middleware=[limit, *middleware],
        state_schema=TaskState if tool else None,
    )


def with_list_in_prompt(model, engine, job, transcript, *, todos):
    """Such an agent has no record of these tasks, so afterwards it is asked about each one."""
    middleware = [TodoListMiddleware()] if todos else []
    agent = clerk(model, engine, len(job.requests), *middleware)
    prompt = "\n".join(["Do all of these tasks:", *(f"- {r.title}" for r in job.requests)])
    state = agent.invoke({"messages": prompt}, {"callbacks": [transcript]})
    conversation = [transcript.conversation[0], *state["messages"]]
    bound = model.bind_tools([*(t for m in middleware for t in m.tools), *make_tools(engine)])
    questions = (f'Is this task done: "{r.title}" Answer only yes or no.' for r in job.requests)
    answers = [bound.invoke([*conversation, question]).text for question in questions]
    words = (re.match(r"\W*(\w*)", answer.lower())[1] for answer in answers)
    return [{"yes": True, "no": False}.get(word) for word in words], answers


def with_tool(model, engine, job, transcript):
    agent = clerk(model, engine, len(job.requests), tool=True)
    start = {"messages": TOOL_REQUEST, "tasks": [r.title for r in job.requests]}
    return claims(agent.invoke(start, {"callbacks": [transcript]}))


def with_middleware(model, engine, job, transcript, *, changes=False):
    journal = Journal(engine) if changes else None
    if journal:
        journal.install()
    queue = TaskQueueMiddleware(world=journal, repeatable=changes)
    agent = clerk(model, engine, len(job.requests), queue)
    start = {"messages": "Do all of the tasks.", "tasks": tasks_of(job, changes)}
    return claims(agent.invoke(start, {"callbacks": [transcript]}))


def tasks_of(job, changes):
    return [Task(r.title, changes=r.changes) if changes else r.title for r in job.requests]


def with_workers(model, engine, job, transcript, *, rules=(), changes=False):
    journal = Journal(engine) if rules or changes else None
    if journal:
        journal.install()
    # A provider's error must stop the benchmark, and not count as the model's failure.
    workers = task_workers(
        clerk(model, engine, 1),
        concurrency=1,
        world=journal,
        rules=rules,
        repeatable=journal is not None,
        stop_on=(Exception,),
    )
    return claims(workers.invoke({"tasks": tasks_of(job, changes)}, {"callbacks": [transcript]}))


def with_own_customer(model, engine, job, transcript):
    """A ticket says who sent it. The model is not told, and nobody knows the right change."""
    customers = {r.title: job.orders[r.order]["customer"] for r in job.requests}

    def limits(task):
        return [*RULES, Only("orders.*", where={"customer": customers[task["title"]]})]

    return with_workers(model, engine, job, transcript, rules=limits)


def claims(state):
    """Whether the queue has each of the job's tasks as done. The model may have added others."""
    tasks = state["tasks"]
    notes = [f"{task['status']}: {task['result']}" for task in tasks]
    return [task["status"] == "done" for task in tasks], notes


ARMS = {
    "plain": partial(with_list_in_prompt, todos=False),
    "write_todos": partial(with_list_in_prompt, todos=True),
    "tool": with_tool,
    "middleware": with_middleware,
    "middleware_changes": partial(with_middleware, changes=True),
    "workers": with_workers,
    "rules": partial(with_workers, rules=RULES),
    "only": with_own_customer,
    "changes": partial(with_workers, changes=True),
}


def run(model, arm, seed):
    """One job in one arm, on a database of its own."""
    job, transcript, began = make_job(seed), Transcript(), time.perf_counter()
    with TemporaryDirectory() as folder:
        engine = create_database(job, path := Path(folder, "orders.db"))
        try:
            called_done, notes = ARMS[arm](model, engine, job, transcript)
        finally:
            engine.dispose()
        counts = score(job, path, called_done[: len(job.requests)])
    return {
        "arm": arm,
        "seed": seed,
        **counts,
        "unclear": called_done.count(None),
        "input_tokens": sum(call["tokens"][0] for call in transcript.calls),
        "output_tokens": sum(call["tokens"][1] for call in transcript.calls),
        "seconds": round(time.perf_counter() - began),
        "claims": notes,
        "calls": transcript.calls,
    }


def run_missing(model, arms, seeds, folder):
    """Run each job that `folder` has no result for, and return all of the results."""
    results = []
    for arm in arms:  # one arm's prompts begin alike, which a server can cache
        for seed in seeds:
            if not (file := folder / f"{arm}-{seed}.json").exists():
                result, draft = run(model, arm, seed), file.with_suffix(".part")
                draft.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
                draft.replace(file)
                progress = "{arm}, seed {seed}: {right} of {tasks} right, in {seconds} s"
                print(progress.format(**result), file=sys.stderr)
            results.append(json.loads(file.read_text(encoding="utf-8")))
    return results


def report(results):
    columns = {
        "tasks": "Tasks",
        "right": "Right",
        "falsely_done": "Falsely called done",
        "unclear": "No clear answer",
        "harmful_writes": "Harmful writes left",
        "input_tokens": "Tokens in",
        "output_tokens": "Tokens out",
    }
    header("Arm", *columns.values())
    for arm in dict.fromkeys(result["arm"] for result in results):
        row(arm, *(f"{sum(r[key] for r in results if r['arm'] == arm):,}" for key in columns))


def json_object(text):
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def claim_folder(folder, options):
    """Refuse to add to the results of another model, or of other settings."""
    # Only a digest is stored, because settings can hold a key.
    digest = hashlib.sha256(json.dumps(options.settings, sort_keys=True).encode()).hexdigest()
    file, label = folder / "model.txt", f"{options.model} {digest[:12]}\n"
    if any(folder.glob("*.json")) and (not file.exists() or file.read_text("utf-8") != label):
        sys.exit(f"{folder} is for another model or other settings. Name a new folder with --out.")
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(label, encoding="utf-8")


def chat_model(options):
    settings = options.settings
    if options.url:
        # Not OPENAI_API_KEY, which would be sent to whoever is at the URL.
        key = os.environ.get("MODEL_API_KEY", "none")
        server = {"model_provider": "openai", "base_url": options.url, "api_key": key}
        settings = server | settings
    return init_chat_model(options.model, **settings)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name for init_chat_model, or the model's name at --url")
    add("--url", help="an OpenAI-compatible server; its key, if any, is read from MODEL_API_KEY")
    add("--settings", type=json_object, default={}, help="the model's keyword arguments, as JSON")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--seeds", nargs="+", type=int, default=range(1, 7), help="a job for each (default: 1-6)")
    add("--out", type=Path, help="the folder for results (default: real_model_runs/MODEL)")
    options = parser.parse_args(arguments)
    folder = options.out or Path("real_model_runs", re.sub(r"[^\w.-]", "_", options.model))
    model = chat_model(options)
    claim_folder(folder, options)
    arms, seeds = dict.fromkeys(options.arms), dict.fromkeys(options.seeds)
    try:
        report(run_missing(model, arms, seeds, folder))
    except Exception as error:
        error.add_note(f"The finished jobs are in {folder}. Run the same command to go on.")
        raise


if __name__ == "__main__":
    main()
