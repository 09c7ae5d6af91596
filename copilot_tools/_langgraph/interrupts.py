"""Interrupts, and the answers that a resume gives to them."""

import re
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._steps import Steps, method
from .checkpoints import checkpointer_of, graph_around
from .nodes import _scratchpad, node_id

INTERRUPT_KEY = "__interrupt__"
"""The key in a graph's output which shows that it paused."""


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


def is_answer_by_id(resume: Any) -> bool:
    """Whether LangGraph reads this value of `resume` as answers by the ids of their interrupts."""
    return isinstance(resume, dict) and all(re.fullmatch("[0-9a-f]{32}", str(k)) for k in resume)


def earlier_pause(config: RunnableConfig) -> Steps[tuple[list[Any], list[Any]] | None]:
    """In a node whose last run paused, rather than broke off: its interrupts, and its answers."""
    saved = yield method(checkpointer_of(config), "get_tuple", graph_around(config))
    own = {w[1]: w[2] for w in (saved.pending_writes if saved else ()) if w[0] == node_id(config)}
    return (list(own[INTERRUPT_KEY]), own.get("__resume__", [])) if INTERRUPT_KEY in own else None
