"""Whatever workers and operators do: no task is lost, done twice, or done without evidence."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command, interrupt

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskState,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.verify import NewRecords
from tests.helpers import chain

THREAD = {"configurable": {"thread_id": "machine"}}
CUT_OFF = AIMessage("First I", response_metadata={"finish_reason": "length"})
REFUSAL = AIMessage("", additional_kwargs={"refusal": "No."})
# Each of these is one attempt. A task works honestly once its list is used up.
BEFORE_PAYING = ["lie", "raise", "cut off", "refuse", "hang", "pause", "outage"]
AFTER_PAYING = ["pay", "pay, raise", "pay, cut off", "pay, odd value", "pay, outage", "pay, hang"]
CAN_FAIL = {"lie", "raise", "cut off"}


class Crash(BaseException):
    """The process dies: this checkpoint, and all that would follow it, is never stored."""


class MortalSaver(InMemorySaver):
    checkpoints_left = None

    async def aput(self, *args):
        if self.checkpoints_left is not None:
            if not self.checkpoints_left:
                raise Crash
            self.checkpoints_left -= 1
        return await super().aput(*args)


class QueueMachine(RuleBasedStateMachine):
    @initialize(
        shape=st.sampled_from(["alone", "verified", "a node"]), width=st.sampled_from([1, 3])
    )
    def set_up(self, shape, width):
        self.shape, self.width, self.saver = shape, width, MortalSaver()
        self.world = {"paid": []}
        self.plans, self.played, self.keys = {}, defaultdict(list), defaultdict(set)
        self.accepted, self.seen_done, self.cancelled = set(), set(), set()
        self.retried_after = Counter()

    def graph(self):
        """A new one for each call, as after a restart."""
        options = {"concurrency": self.width, "world": self.world, "stop_on": (ConnectionError,)}
        if self.shape == "a node":
            return chain(TaskState, task_workers(self.work, **options), checkpointer=self.saver)
        workers = task_workers(self.work, checkpointer=self.saver, **options)
        return with_verification(workers, world=self.world) if self.shape == "verified" else workers

    async def work(self, state):
        task = get_current_task(state)
        title, plan = task["title"], self.plans[task["title"]]
        self.keys[title].add(task["idempotency_key"])
        act = plan.pop(0) if plan else "pay"
        self.played[title].append(act)
        if act == "pause":
            interrupt(title)
        if act.startswith("pay") or act == "pause":
            self.world["paid"].append(title)  # not idempotent, and it uses no key
        if act.endswith("hang"):
            self.hanging.set()
            await asyncio.Future()
        if act.endswith("outage"):
            raise ConnectionError
        if act.endswith("raise"):
            raise RuntimeError
        ends = {"cut off": CUT_OFF, "refuse": REFUSAL, "odd value": object()}
        return ends.get(act.removeprefix("pay, "), "Done!")

    def run(self, given, crash_after=None):
        """Run until the graph ends, pauses or crashes. A run that hangs is killed."""

        async def until_it_hangs():
            self.hanging = asyncio.Event()
            run = asyncio.ensure_future(self.graph().ainvoke(given, THREAD, durability="sync"))
            hung = asyncio.ensure_future(self.hanging.wait())
            await asyncio.wait([run, hung], return_when=asyncio.FIRST_COMPLETED)
            if not run.done():  # the kill comes between steps, when no other task is under way
                await asyncio.wait([run], timeout=0.15)
                run.cancel()
            return await run

        self.saver.checkpoints_left = crash_after
        try:
            with suppress(Crash, ConnectionError, asyncio.CancelledError):
                return asyncio.run(until_it_hangs())
        finally:
            self.saver.checkpoints_left = None

    @rule(
        plans=st.lists(
            st.lists(st.sampled_from(BEFORE_PAYING + AFTER_PAYING), max_size=3),
            min_size=1,
            max_size=4,
        ),
        chained=st.booleans(),
        crash_after=st.none() | st.integers(2, 8),
    )
    def send_tasks(self, plans, chained, crash_after):
        tasks = []
        for plan in plans:
            title = f"t{len(self.plans)}"
            self.plans[title] = list(plan)
            needs = [tasks[-1]["title"]] if chained and tasks else []
            tasks.append(Task(title, changes={"paid": NewRecords(title)}, depends_on=needs))
        with suppress(SetupError):
            self.run({"tasks": tasks}, crash_after)
            self.accepted |= {task["title"] for task in tasks}

    @rule()
    def send_a_bad_task(self):
        with suppress(ValueError):
            bad = {"tasks": [Task("bad", depends_on=["typo"])]}
            self.graph().update_state(THREAD, bad, as_node=START)

    @rule(crash_after=st.none() | st.integers(0, 5))
    def resume(self, crash_after):
        state = self.graph().get_state(THREAD)
        answers = {pause.id: "yes" for pause in state.interrupts}
        if state.tasks:
            self.run(Command(resume=answers) if answers else None, crash_after)

    @rule(choice=st.integers(0, 20))
    def cancel_or_retry(self, choice):
        if not (tasks := [task for task in self.records() if task["status"] != "done"]):
            return
        task, control = tasks[choice % len(tasks)], QueueControl(self.graph(), THREAD)
        title = task["title"]
        with suppress(SetupError):  # after a crash between a step's writes and its checkpoint
            if task["status"] in ("pending", "current"):
                control.cancel([title])
                self.cancelled.add(title)
            elif title not in self.world["paid"]:
                control.retry([title])
                self.cancelled.discard(title)
                self.retried_after[title] = len(self.played[title])

    @rule()
    def add_a_task(self):
        self.plans[title := f"t{len(self.plans)}"] = []
        task = Task(title, changes={"paid": NewRecords(title)})
        with suppress(SetupError):
            QueueControl(self.graph(), THREAD).add([task])
            self.accepted.add(title)

    def records(self):
        return QueueControl(self.graph(), THREAD).tasks()

    @invariant()
    def nothing_is_lost_repeated_or_unproven(self):
        records, paid = self.records(), Counter(self.world["paid"])
        assert sorted(task["title"] for task in records) == sorted(self.accepted)
        assert set(paid.values()) <= {1}
        done = {task["title"] for task in records if task["status"] == "done"}
        assert self.seen_done <= done <= paid.keys()
        self.seen_done = done
        assert {
            task["title"] for task in records if task["status"] == "cancelled"
        } == self.cancelled
        assert len(set().union(*self.keys.values())) == len(self.keys)

    def teardown(self):
        if not hasattr(self, "saver"):
            return
        for _ in range(sum(map(len, self.plans.values())) + 2):
            self.resume(None)
        self.nothing_is_lost_repeated_or_unproven()
        records = {task["id"]: task for task in self.records()}
        for task in records.values():
            played = self.played[task["title"]][self.retried_after[task["title"]] :]
            if task["status"] == "failed":
                assert played[-1] == "refuse" or sum(act in CAN_FAIL for act in played) == 3
            elif task["status"] not in ("done", "cancelled"):
                assert any(records[needed]["status"] != "done" for needed in task["depends_on"])
        if report := self.graph().get_state(THREAD).values.get("verification"):
            assert not report["passed"] or all(t["status"] != "pending" for t in records.values())


TestQueueMachine = QueueMachine.TestCase
TestQueueMachine.settings = settings(max_examples=60, stateful_step_count=10)
