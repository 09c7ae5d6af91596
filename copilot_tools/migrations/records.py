"""Versions 1 and 2 of the task record, and of the tasks that are handed out."""

from collections.abc import Mapping
from typing import Any

from .keys import VERSION_1, VERSION_2

_DOUBTS = {
    "requested": "A tool's action was requested or partly done, and no undo can take that back.",
    "landed": "Its work may have been done.",
}


def upgrade_record(old: Mapping[str, Any]) -> Any:
    """The record in version 3, which has an attempt log and a stored idempotency key."""
    record = {name: old[name] for name in old if name not in (*_DOUBTS, "unchecked")}
    record["version"] = 3
    record["key_from"] = VERSION_1 if old["version"] == 1 else VERSION_2
    if "FAILED: " in (old["result"] or "") and old["status"] != "done":
        record["feedback"] = "The check did not pass."  # its report has values of the world in it
    log = []
    has_ended = old["status"] in ("done", "failed")
    if old["attempts"] or has_ended or old["status"] == "current" or "unchecked" in old:
        log += _unknown_work()
    if old["status"] != "current" and log:
        log.append({"event": "ended"})
    log += [{"event": "stuck", "detail": why} for name, why in _DOUBTS.items() if name in old]
    if "unchecked" in old:
        log.append({"event": "unchecked", "detail": _upgrade_ending(old["unchecked"])})
    return record | ({"log": log} if log else {})


def upgrade_assignment(old: Mapping[str, Any], task: Mapping[str, Any]) -> tuple[Any, Any]:
    """An assignment of version 2, and the fields that its task's record gains in version 3."""
    kept = ("node", "order", "interrupts", "answers")
    assignment = {"version": 3, **{name: old[name] for name in kept if name in old}}
    fields = {"key_from": task.get("key_from", VERSION_2)}
    if usage := old.get("usage"):
        fields["usage"] = {
            name: n + task.get("usage", {}).get(name, 0) for name, n in usage.items()
        }
    log = list(task.get("log", ()))
    is_open = task["status"] in ("pending", "current")
    if not is_open or not (old.get("started") or old.get("paused")):
        return assignment, fields
    if not log or log[-1]["event"] != "unchecked":
        log += _unknown_work()
        if old.get("paused"):
            log.append({"event": "paused"})
    if "requested" in old and not old.get("paused"):
        log.append({"event": "stuck", "detail": _DOUBTS["requested"]})
    return assignment, fields | {"status": "current", "log": log}


def assignment_from_send(sent: Mapping[str, Any], node_id: str, pause: Any) -> dict[str, Any]:
    """Version 1 stored a `Send` for each task. This is its assignment in version 2.

    `pause` holds the interrupts and the answers of a worker that paused.
    """
    # Nothing says which of the Sends had been let in to a worker.
    assignment = {"node": node_id, "order": sent["order"], "started": True}
    if pause:
        assignment |= {"paused": True, "interrupts": pause[0], "answers": pause[1]}
    return assignment


def _unknown_work() -> list[dict[str, Any]]:
    """What a worker ran was not stored, so it may have been anything."""
    return [
        {"event": "began"},
        {"event": "called", "name": "a worker of an earlier release", "id": "before version 3"},
    ]


def _upgrade_ending(old: list[Any]) -> dict[str, Any]:
    padded: list[Any] = old + [None] * (5 - len(old))
    kind, text, raised, retry, output = padded
    return {
        "kind": kind if kind in ("finished", "stopped") else "unfinished",
        "text": text,
        "raised": bool(raised),
        "retry": retry if retry in ("counted", "free") else "never",
        "output": output,
    }
