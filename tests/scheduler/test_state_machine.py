"""Whatever workers, machines and operators do, no task is lost, repeated or wrongly done.

Each outside call is counted in a file, so the count holds across threads and processes.
"""

import asyncio
import multiprocessing
import os
import time
import warnings
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, RetryPolicy, interrupt

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskState,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.scheduler import lease
from copilot_tools.testing import tool_call
from tests.helpers import agent, chain

THREAD = {"configurable": {"thread_id": "machine"}}
TIMEOUT = 0.3
CUT_OFF = AIMessage("First I", response_metadata={"finish_reason": "length"})
MISHAPS = ["raise", "cut off", "outage", "kill", "slow", "lose the executor", "break the model"]
# Each of these is one run of the worker. Once a task's plan is used up, its worker just pays.
RUNS = [
    "pay",
    "pause, pay",
    *MISHAPS,
    *(f"pay, {mishap}" for mishap in MISHAPS),
    "slow, pay",
]


class Killed(BaseException):
    """The process dies: this checkpoint, and all that would follow it, is never stored."""


class Outage(Exception):
    """It stops the run, by `stop_on`."""


@dataclass
class Desk:
    """The workers, and the outside world that they reach."""

    folder: Path
    can_pause: bool

    def note(self, event, title):
        with (self.folder / event).open("a") as file:
            file.write(f"{title}\n")

    def count(self, event):
        path = self.folder / event
        return Counter(path.read_text().splitlines() if path.exists() else ())

    def act(self, task):
        """Play the next run of the task's plan, and give its steps."""
        title = task["title"]
        self.note("keys", f"{title} {task['idempotency_key']}")
        steps = [*task["data"], *["pay"] * 99][self.count("runs")[title]].split(", ")
        if "pause" in steps and self.can_pause:
            interrupt(title)
        self.note("runs", title)
        for step in steps:
            self.take(step, title)
        return steps

    def take(self, step, title):
        if step == "pay":
            self.note("paid", title)  # not idempotent, and it uses no key
        if step in MISHAPS:
            self.note("mishaps", title)
        if step == "slow":
            time.sleep(TIMEOUT * 1.2)
        if step == "lose the executor" and multiprocessing.parent_process():
            os._exit(9)
        if step == "kill":
            (self.folder / "dead").touch()
            raise Killed
        if step == "outage":
            raise Outage
        if step in ("raise", "lose the executor"):
            raise RuntimeError

    def reply(self, title, steps):
        if "cut off" in steps:
            return CUT_OFF
        if "slow" not in steps:
            self.note("finished", title)
        return "Done!"

    def function(self, state):
        task = get_current_task(state)
        return self.reply(task["title"], self.act(task))

    def agent(self):
        def work(runtime: ToolRuntime) -> str:
            """Do the task."""
            return ", ".join(self.act(get_current_task(runtime.state)))

        def script(messages):
            last = messages[-1]
            if last.type == "human":
                return tool_call("work")
            if "break the model" in last.text and not self.count("broken")[last.tool_call_id]:
                self.note("broken", last.tool_call_id)
                raise ConnectionError
            return self.reply(messages[0].text.splitlines()[0], last.text)

        return agent(script, [work])


class MortalSaver(InMemorySaver):
    def __init__(self, dead):
        super().__init__()
        self.dead = dead
        self.checkpoints_left = None

    def put(self, config, *args):
        if config["configurable"]["checkpoint_ns"] == lease.NAMESPACE:
            return super().put(config, *args)
        if self.checkpoints_left == 0:
            self.dead.touch()
        if self.dead.exists():
            raise Killed
        if self.checkpoints_left:
            self.checkpoints_left -= 1
        return super().put(config, *args)

    def put_writes(self, *args):
        if self.dead.exists():
            raise Killed
        super().put_writes(*args)


def processes(width):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return ProcessPoolExecutor(width, context)


HOSTS = {
    "function": lambda _: nullcontext(),
    "agent": lambda _: nullcontext(),
    "function on threads": ThreadPoolExecutor,
    "agent on threads": ThreadPoolExecutor,
    "function on processes": processes,
}


class QueueMachine(RuleBasedStateMachine):
    def __init__(self, host):
        super().__init__()
        self.host = host
        self.folder = TemporaryDirectory(ignore_cleanup_errors=True)
        self.desk = Desk(Path(self.folder.name), can_pause=" on " not in host)
        self.saver = MortalSaver(self.desk.folder / "dead")
        self.sent = 0
        self.accepted = set()
        self.seen_done = set()
        self.cancelled = set()
        self.named_in_retry = Counter()
        self.was_disturbed = False

    @initialize(
        shape=st.sampled_from(["alone", "verified", "a node"]),
        width=st.sampled_from([1, 3]),
        repeatable=st.sampled_from([False, False, True]),
        is_checked=st.booleans(),
        is_async=st.booleans(),
        durability=st.sampled_from([None, "exit"]),
    )
    def set_up(self, **options):
        vars(self).update(options)
        self.control = QueueControl(self.graph(), THREAD)

    def graph(self, executor=None):
        """A new one for each call, as after a restart."""
        workers = task_workers(
            self.desk.agent() if "agent" in self.host else self.desk.function,
            concurrency=self.width,
            check=self.has_paid if self.is_checked else None,
            repeatable=self.repeatable,
            timeout=TIMEOUT,
            stop_on=(Outage,),
            executor=executor,
            retry_policy=RetryPolicy(0.001, jitter=False, retry_on=Exception),
            checkpointer=None if self.shape == "a node" else self.saver,
        )
        if self.shape == "a node":
            return chain(TaskState, workers, checkpointer=self.saver)
        return with_verification(workers, world={}) if self.shape == "verified" else workers

    def has_paid(self, task):
        return task["title"] in self.desk.count("paid")

    def run(self, given, kill_after):
        """Run until the graph ends, pauses, stops or is killed."""
        self.saver.checkpoints_left = kill_after
        with HOSTS[self.host](self.width) as executor, suppress(Killed, Outage, BrokenExecutor):
            graph = self.graph(executor)
            if self.is_async:
                asyncio.run(graph.ainvoke(given, THREAD, durability=self.durability))
            else:
                graph.invoke(given, THREAD, durability=self.durability)
        self.was_disturbed |= self.saver.dead.exists()
        self.saver.dead.unlink(missing_ok=True)
        self.saver.checkpoints_left = None

    def new_task(self, plan, depends_on=()):
        self.sent += 1
        return Task(f"t{self.sent}", data=plan, depends_on=depends_on)

    @rule(
        plans=st.lists(st.lists(st.sampled_from(RUNS), max_size=2), min_size=1, max_size=4),
        is_chain=st.booleans(),
        kill_after=st.none() | st.integers(4, 12),
    )
    def send_tasks(self, plans, is_chain, kill_after):
        tasks = []
        for plan in plans:
            tasks.append(self.new_task(plan, [tasks[-1]["title"]] if is_chain and tasks else []))
        titles = {task["title"] for task in tasks}
        with suppress(SetupError):
            self.run({"tasks": tasks}, kill_after)
            # A restarted program sends its job again if the kill came before that was stored.
            while titles.isdisjoint(self.titles()):
                self.run({"tasks": tasks}, None)
            self.accepted |= titles

    @rule()
    def send_a_bad_task(self):
        with suppress(ValueError):
            bad = {"tasks": [Task("bad", depends_on=["typo"])]}
            self.graph().update_state(THREAD, bad, as_node=START)

    @rule(kill_after=st.none() | st.integers(0, 5))
    def resume(self, kill_after):
        state = self.graph().get_state(THREAD)
        answers = {pause.id: "yes" for pause in state.interrupts}
        if state.tasks:
            self.run(Command(resume=answers) if answers else None, kill_after)

    @rule(choice=st.integers(0, 20))
    def cancel_or_retry(self, choice):
        if not (tasks := [task for task in self.control.tasks() if task["status"] != "done"]):
            return
        task = tasks[choice % len(tasks)]
        title = task["title"]
        with suppress(SetupError):  # after a kill between a step's writes and its checkpoint
            if task["status"] in ("pending", "current"):
                self.control.cancel([title])
                self.cancelled.add(title)
            else:
                self.control.retry([title])
                self.cancelled.discard(title)
                self.named_in_retry[title] += 1

    @rule()
    def retry_all(self):
        with suppress(SetupError), warnings.catch_warnings(action="ignore"):
            self.control.retry()

    @rule()
    def add_a_task(self):
        task = self.new_task([])
        with suppress(SetupError):
            self.control.add([task])
            self.accepted.add(task["title"])

    def titles(self, status=None):
        return {task["title"] for task in self.control.tasks() if status in (None, task["status"])}

    @invariant()
    def nothing_is_lost(self):
        assert sorted(task["title"] for task in self.control.tasks()) == sorted(self.accepted)
        assert self.titles("cancelled") == self.cancelled

    @invariant()
    def nothing_runs_twice_unless_it_may(self):
        for title, count in self.desk.count("runs").items():
            assert self.repeatable or count <= 1 + self.named_in_retry[title]

    @invariant()
    def what_is_done_was_finished_and_stays_done(self):
        done = self.titles("done")
        assert self.seen_done <= done <= self.desk.count("finished").keys()
        assert not self.is_checked or done <= self.desk.count("paid").keys()
        self.seen_done = done

    @invariant()
    def each_task_has_one_key_of_its_own(self):
        pairs = [line.split() for line in self.desk.count("keys")]
        assert len({title for title, _ in pairs}) == len({key for _, key in pairs}) == len(pairs)

    def teardown(self):
        with self.folder:
            if hasattr(self, "shape"):
                self.finish()

    def finish(self):
        for _ in range(3 * self.sent + 2):
            self.resume(None)
        self.nothing_is_lost()
        self.nothing_runs_twice_unless_it_may()
        self.what_is_done_was_finished_and_stays_done()
        records = {task["id"]: task for task in self.control.tasks()}
        mishaps = self.desk.count("mishaps")
        for task in records.values():
            if task["status"] == "failed":
                shares_its_fate = self.was_disturbed or ("processes" in self.host and mishaps)
                assert task["title"] in mishaps or shares_its_fate or "timeout" in task["result"]
            elif task["status"] not in ("done", "cancelled"):
                assert any(records[needed]["status"] != "done" for needed in task["depends_on"])


@pytest.mark.parametrize("examples", [4, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("host", HOSTS)
def test_the_queue(host, examples):
    limits = settings(max_examples=examples, stateful_step_count=8)
    run_state_machine_as_test(lambda: QueueMachine(host), settings=limits)
