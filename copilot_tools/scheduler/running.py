"""An attempt that runs in the background, while the graph takes further steps."""

import time
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt

from .._langgraph.detached import DetachedNode
from .._steps import Background, Step, Steps
from .._text import shorten
from ..attempts.pipeline import Attempted, Job, Postponed, Worker
from ..tasks import context
from ..tasks.records import Usage
from .assignments import Assignment


class Running:
    """One attempt, from its start until its result is collected."""

    def __init__(self, job: Job, assignment: Assignment, config: RunnableConfig) -> None:
        self.job = job
        self.assignment = assignment
        self.node = DetachedNode(config, assignment["node"], resumes=job.resumed)
        self.node.config["metadata"] |= {"task_id": job.task["id"], "task_title": job.task["title"]}
        self.began = self.ended = time.monotonic()

    def prepare(self, worker: Worker) -> Steps[Background]:
        """Open the attempt's trace, while the step's own is open, and give it ready to start."""
        task = self.job.task
        config = self.node.config
        trace = None
        manager: Any = config.get("callbacks")
        if manager and manager.handlers:
            manager = manager.copy()
            manager.add_metadata(config["metadata"])
            name = shorten(task["title"], 80)
            given = {"id": task["id"], "title": task["title"]}
            trace = yield _either(manager.on_chain_start, None, given, name=name)
            config["callbacks"] = trace.get_child()
        self.background = Background(self._attempt(worker, trace), self.node.context())
        return self.background

    def _attempt(self, worker: Worker, trace: Any) -> Steps[Attempted]:
        try:
            attempted = yield from worker.attempt(self.job, self.node.config)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.ended = time.monotonic()
            if isinstance(error, GraphInterrupt | Postponed):
                event = "retry" if isinstance(error, Postponed) else "paused"
                context.announce([self.job.task], event)
            if trace:
                yield _either(trace.on_chain_error, error)
            raise
        self.ended = time.monotonic()
        task = attempted.task
        if trace:
            yield _either(trace.on_chain_end, {"status": task["status"], "result": task["result"]})
        return attempted

    def usage_after(self, *earlier: Usage | None) -> Usage:
        """What this attempt has cost, added to the earlier amounts."""
        known = [usage for usage in earlier if usage]
        tokens = self.job.observer.tokens
        return {
            "input_tokens": sum(u["input_tokens"] for u in known) + sum(t[0] for t in tokens),
            "output_tokens": sum(u["output_tokens"] for u in known) + sum(t[1] for t in tokens),
            "seconds": round(sum(u["seconds"] for u in known) + self.ended - self.began, 6),
        }


def _either(callback: Any, *args: Any, **kwargs: Any) -> Step:
    """A run's callback manager is async just when the run is."""
    bound = partial(callback, *args, **kwargs)
    return Step(bound, bound)
