"""See to it that no attempt holds its locks for more than five minutes at a stretch."""

import time
from contextlib import suppress
from typing import Any

from ...verify.worlds.recording import AttemptLost
from .connection import AttemptConnection

LONGEST_HOLD = 300.0
"""For how many seconds an attempt may hold locks at a stretch."""
_LOOK_UP_EVERY = 0.01


def watch(transaction: Any, connection: AttemptConnection) -> None:
    """Free the locks of a transaction that has been open for too long."""
    session = connection.session
    while transaction.connection is connection:
        limit = session.longest_hold(LONGEST_HOLD)
        began_at = session.began_at
        if began_at is not None and time.monotonic() - began_at > limit:
            with suppress(Exception):  # the attempt hears of it at its next step
                _end_long_hold(transaction, connection, limit)
        connection.closed.wait(min(0.5, limit / 4))


def _end_long_hold(transaction: Any, connection: AttemptConnection, limit: float) -> None:
    session = connection.session
    is_waiting = transaction.is_in_use and connection.waits_for_another_attempt()
    is_reading = transaction.is_in_use and not session.recorder.wrote
    if (is_waiting or is_reading) and not (session.has_writes or session.has_locks):
        return
    give_up_at = time.monotonic() + min(5, limit)
    while time.monotonic() < give_up_at:  # a short transaction of a tool may end first
        is_in_use = transaction.is_in_use
        began_at = session.began_at
        if began_at is not None and time.monotonic() - began_at <= limit:
            return  # it had only waited, and has just got its first lock
        if not is_in_use:
            with transaction.exclusive():
                if transaction.connection is not connection:
                    return
                if transaction.before_setting_aside():
                    transaction.set_aside()
                    return
        time.sleep(_LOOK_UP_EVERY)
    cause = f"One of its transactions was still open after it had held locks for {limit:g} s."
    transaction.loss = transaction.loss or AttemptLost(cause, "free" if is_waiting else "counted")
    with transaction.exclusive(cancels=True):
        transaction.lose(cause)
