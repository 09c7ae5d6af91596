"""Why an atomic attempt loses its writes, and whether another attempt could do better."""

from ...verify.worlds.postgres import sqlstate
from ...verify.worlds.recording import AttemptLost
from ..conflicts import Conflicted
from ..database import is_refusal
from .session import driver_error

# Serialization failure and deadlock.
_CONFLICTS = ("40001", "40P01")
LOCK_TIMEOUT = "55P03"
NOT_WRITTEN_AGAIN = "Its rows were set aside while it waited, and cannot be written again."
ADVICE = "Workers with `atomic=False` leave their rows in place while they wait."
_KEYS_ARE_REUSED = "\nSQLite gives a key out again, unless the table has AUTOINCREMENT."
BLOCKED_LOOP = (
    "It had to wait for another task, in async code on a sync engine, and that would have stopped "
    "the event loop. Use an async engine or sync tools, or pass `atomic=False`."
)


def is_conflict(error: BaseException) -> bool:
    return sqlstate(driver_error(error)) in _CONFLICTS


def causes(error: BaseException) -> str:
    return (
        error.causes if isinstance(error, Conflicted) else str(driver_error(error)).split("\n")[0]
    )


def why_stale(error: Exception, *, is_sqlite: bool) -> str:
    """Why a plan's rows cannot be written."""
    is_about_keys = is_sqlite and isinstance(error, Conflicted) and error.is_about_new_keys
    return causes(error).strip() + "." + _KEYS_ARE_REUSED * is_about_keys


def why_not_written_again(error: Exception, *, is_sqlite: bool) -> AttemptLost:
    cause = f"{NOT_WRITTEN_AGAIN}\n{causes(error)}"
    if isinstance(error, Conflicted) and error.is_about_new_keys:
        return AttemptLost(cause + _KEYS_ARE_REUSED * is_sqlite, "free")
    if is_refusal(error) or (isinstance(error, Conflicted) and error.is_refusal):
        return AttemptLost(f"{cause}\n{ADVICE}", "never")
    return AttemptLost(cause)
