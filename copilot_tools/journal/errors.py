"""What the journal raises."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from .. import _refused
from ..verify.diff.paths import Path

REFUSAL_MARK = "The journal refuses "
"""Every refusal starts with this, also one that a trigger raises."""
GIVEN_UP = f"{REFUSAL_MARK}this write, because the attempt that it belongs to has ended."


class Refused(_refused.Refused, SQLAlchemyError):
    """The journal's own kind of `Refused`, which code that handles a database's errors catches."""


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


def not_atomic(what: str) -> Refused:
    """The refusal of something that cannot be a part of an attempt's one transaction."""
    return Refused(
        f"{REFUSAL_MARK}{what.removesuffix(',')}, because the attempt is one transaction. Workers "
        "with `atomic=False` allow it."
    )


def unjudged(what: str) -> Refused:
    """The refusal of something that would store a write before the rules had seen it."""
    return Refused(
        f"{REFUSAL_MARK}{what} inside a scope with rules, because it could not judge the writes "
        "first. Use a transaction, and commit the connection."
    )


def raise_if_refusal(error: BaseException, of_the_fence: str = "") -> None:
    """Raise `Refused` for a driver's error that comes from one of the journal's triggers.

    The fence says that an attempt has ended, unless another reason is given for it.
    """
    _, mark, rest = str(error).partition("\n")[0].partition(REFUSAL_MARK)
    if mark:
        raise Refused(
            of_the_fence if of_the_fence and GIVEN_UP in mark + rest else mark + rest
        ) from None
