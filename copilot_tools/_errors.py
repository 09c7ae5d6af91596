"""Errors that several parts of the library raise."""


class SetupError(ValueError):
    """Raised for a mistake in how a graph is put together, which no retry can mend.

    It ends the run and counts against no task. The message names the fix.

    >>> from copilot_tools import Task, task_workers
    >>> try:
    ...     task_workers(lambda state: "ok").invoke({"tasks": [Task("Pay", changes={"paid": 1})]})
    ... except SetupError as error:
    ...     print(str(error).split(".")[0])
    Task 'Pay' has `changes`, but nothing can check them
    """


class NewerVersionError(ValueError):
    """Stored data comes from a later release than this one."""


def refuse_newer(what: str, version: int, supported: int) -> None:
    """Raise if stored data comes from a later release than this one."""
    if version > supported:
        raise NewerVersionError(
            f"{what} has version {version}, and this release reads up to {supported}. "
            "Upgrade langgraph-copilot-tools."
        )
