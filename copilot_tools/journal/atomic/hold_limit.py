"""See to it that no attempt holds its locks for more than five minutes at a stretch."""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from ...verify.worlds.recording import AttemptLost
from ..capture.threads import in_background
from .connection import AttemptConnection

LONGEST_HOLD = 300.0
"""For how many seconds an attempt may hold locks at a stretch."""
_FIRST_LOOK_AFTER = 0.2
_LOOK_UP_EVERY = 0.01
_lock = threading.Lock()
_new: list[tuple[Any, AttemptConnection]] = []


def watch(transaction: Any, connection: AttemptConnection) -> None:
    """Free the transaction's locks if it stays open for too long."""
    with _lock:
        if not _new:
            in_background(_watch_those_still_open)
        _new.append((transaction, connection))


def _watch_those_still_open() -> None:
    """A thread for each would cost more than a quick attempt's statements."""
    time.sleep(_FIRST_LOOK_AFTER)
    with _lock:
        new = _new.copy()
        _new.clear()
    for transaction, connection in new:
        if transaction.connection is connection:
            in_background(partial(_watch_one, transaction, connection))


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _new.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _watch_one(transaction: Any, connection: AttemptConnection) -> None:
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
