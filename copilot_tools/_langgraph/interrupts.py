"""Interrupts, and the answers that a resume gives to them."""

import re
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .._steps import Steps, method
from .checkpoints import checkpointer_of, graph_around
from .durability import durability_of, wait_for_checkpoint
from .nodes import _scratchpad, node_id

INTERRUPT_KEY = "__interrupt__"
"""The key in a graph's output which shows that it paused."""

_NULL_TASK = "00000000-0000-0000-0000-000000000000"


def resume_answers() -> list[Any]:
    """In a node: the answers to its interrupts so far. The next one's position is their number."""
    return list(_scratchpad().resume)


def is_answered() -> bool:
    """In a node: whether it has been given an answer to an interrupt, read yet or not."""
    scratchpad = _scratchpad()
    return bool(scratchpad and (scratchpad.resume or scratchpad.get_null_resume(False) is not None))


def take_bare_answer(config: RunnableConfig) -> Any:
    """In a node: the value of a `Command(resume=…)` that names no interrupt, or `None`."""
    return config["configurable"]["__pregel_scratchpad"].get_null_resume(True)


def answers_by_id(config: RunnableConfig) -> dict[str, Any]:
    """In a node: what a `Command(resume=…)` has answered, by the ids of the interrupts."""
    return dict(config["configurable"].get("__pregel_resume_map") or {})


def is_answer_by_id(resume: Any) -> bool:
    """Whether LangGraph reads this value of `resume` as answers by the ids of their interrupts."""
    return isinstance(resume, dict) and all(re.fullmatch("[0-9a-f]{32}", str(k)) for k in resume)


def earlier_pause(config: RunnableConfig) -> Steps[tuple[list[Any], list[Any]] | None]:
    """In a node whose last run paused, rather than broke off: its interrupts, and its answers."""
    saved = yield method(checkpointer_of(config), "get_tuple", graph_around(config))
    own = {w[1]: w[2] for w in (saved.pending_writes if saved else ()) if w[0] == node_id(config)}
    return (list(own[INTERRUPT_KEY]), own.get("__resume__", [])) if INTERRUPT_KEY in own else None


def forget_bare_answer(config: RunnableConfig) -> Steps[None]:
    """In a node: let only this call of the outermost graph have an answer that names no interrupt.

    LangGraph stores such an answer, and would give it to the next question at every resume.
    """
    known = config["configurable"]
    is_answered = known["__pregel_scratchpad"].get_null_resume(False) is not None
    # With "exit", an answer that has been used is never stored.
    if not is_answered or durability_of(config) == "exit":
        return
    # A special write replaces the one before it, unless that is still on its way.
    address = {
        "thread_id": str(known["thread_id"]),
        "checkpoint_ns": "",
        "checkpoint_id": known["checkpoint_map"][""],
    }
    yield from wait_for_checkpoint(config, "", _has_bare_answer)
    saver = checkpointer_of(config)
    yield method(saver, "put_writes", {"configurable": address}, [("__resume__", None)], _NULL_TASK)


def _has_bare_answer(saved: CheckpointTuple) -> bool:
    return any(write[:2] == (_NULL_TASK, "__resume__") for write in saved.pending_writes or ())
