"""What the journal raises."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from .._langgraph.errors import ErrorForTheModel
from ..verify.diff.paths import Path

REFUSAL_MARK = "The journal refuses "
"""Every refusal starts with this, also one that a trigger raises."""
GIVEN_UP = f"{REFUSAL_MARK}this write, because the attempt that it belongs to has ended."


class Refused(ErrorForTheModel, SQLAlchemyError):
    """Raised in a tool for a statement or a commit that the journal, or a rule, does not allow.

    What was refused has not been stored. `ToolNode`, `create_agent` and LangChain's SQL toolkit
    all give the message to the model as the tool's error.

    Args:
        message: What was refused, and why.

    >>> from sqlalchemy import create_engine
    >>> from copilot_tools.journal import Journal
    >>> engine = create_engine("sqlite://")
    >>> journal = Journal(engine)
    >>> journal.install()
    >>> try:
    ...     with journal.scope("tidy"), engine.begin() as connection:
    ...         connection.exec_driver_sql("drop table orders")
    ... except Refused as error:
    ...     print(str(error).partition(",")[0])
    The journal refuses DROP table orders inside a scope
    """


class UndoConflict(Exception):
    """Raised when writes cannot be undone without harm to others. Nothing has been changed.

    Args:
        message: The rows in the way, each with the cause. It quotes keys, but no other value.
        paths: The paths of those rows or values. They are kept as `.paths`.

    >>> UndoConflict("orders[1].status was changed by someone else.", [("orders", 1)]).paths
    [('orders', 1)]
    """

    def __init__(self, message: str, paths: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.paths: list[tuple[Any, ...]] = list(paths)


def not_recordable(what: str, advice: str = "") -> Refused:
    """The refusal of something that the journal could not follow."""
    reason = f"{REFUSAL_MARK}{what} inside a scope, because it could not record or undo it."
    return Refused(f"{reason} {advice}".strip())


def unjudged(what: str) -> Refused:
    """The refusal of something that would store a write before the rules had seen it."""
    return Refused(
        f"{REFUSAL_MARK}{what} inside a scope with rules, because it could not judge the writes "
        "first. Use a transaction, and commit the connection."
    )


def raise_if_refusal(error: BaseException) -> None:
    """Raise `Refused` for a driver's error that comes from one of the journal's triggers."""
    _, mark, rest = str(error).partition("\n")[0].partition(REFUSAL_MARK)
    if mark:
        raise Refused(mark + rest) from None
