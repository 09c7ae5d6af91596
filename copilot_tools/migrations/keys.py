"""Idempotency keys from before they had a salt. A task that was under way then keeps its key."""

from collections.abc import Mapping, Sequence
from typing import Any

VERSION_1 = "version 1"
VERSION_2 = "version 2"
VERSION_2_LISTS = "version 2 on plain lists"

_VERSION_1_GUIDANCE = (
    "You may tell the user that this step happened, but nothing beyond it.",
    "Tell the user that it failed, and do not say that it is done.",
)


def old_key_parts(task: Mapping[str, Any], scopes: Sequence[str]) -> list[str]:
    """What went into the task's key, besides the thread's id and its own."""
    if task.get("key_from") == VERSION_1:
        return []
    if task.get("key_from") == VERSION_2_LISTS:
        return [task["title"], *scopes]
    return list(scopes)


def key_on_plain_lists(reply: str) -> str:
    """Where the current task's key is from, given the task tool's last reply, which has none.

    Plain lists have no version. Version 1 ended each reply with an `Outcome`'s own guidance.
    """
    return VERSION_1 if reply.endswith(_VERSION_1_GUIDANCE) else VERSION_2_LISTS
