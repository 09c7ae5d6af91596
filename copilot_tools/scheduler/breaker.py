"""Stop a run in which a service turns away one task after another.

Tasks are in a row if no other gets through, not even one that is still running. Each task that has
met such an error alone raises the limit by one, so a few expired accounts stop no long queue.
"""

from .._services.reading import Kind, read_error

MOST_DENIED = 3
MOST_OTHERS = 10
"""For a model's 400s, and for tasks that have failed on a rate limit or an outage."""


class CircuitBreaker:
    """Counts each task once, at the first error that may be no fault of its own."""

    def __init__(self) -> None:
        self._counted: set[str] = set()
        self._in_a_row = 0
        """How many of them have come since an attempt last got through."""
        self._may_wait: set[str] = set()
        self.error: BaseException | None = None
        """It is set while so many have come in a row that nothing more should start."""
        self.waiting: list[str] = []
        """The tasks that use no further attempt until others have been tried."""

    def note(self, task_id: str, error: BaseException | None, *, has_failed: bool) -> None:
        """Take in how an attempt has ended."""
        if error is None:
            self._in_a_row = 0
            self.error = None
            return
        reading = read_error(error)
        if reading.kind in (Kind.DENIED, Kind.LOCKED_OUT):
            limit = MOST_DENIED
        elif reading.kind is Kind.BAD_REQUEST or (reading.is_temporary and has_failed):
            limit = MOST_OTHERS
        else:
            return
        if task_id in self._counted:
            return
        self._counted.add(task_id)
        self._may_wait.add(task_id)
        self._in_a_row += 1
        # The more tasks have met such an error alone, the likelier it is that some are neighbours.
        met_alone = len(self._counted) - self._in_a_row
        if self._in_a_row >= limit + met_alone:
            self.error = error

    def should_wait(self, task_id: str) -> bool:
        """Whether the task has only just been counted."""
        return task_id in self._may_wait

    def hold(self, task_id: str) -> None:
        self._may_wait.remove(task_id)
        self.waiting.append(task_id)

    def release(self, *, is_idle: bool) -> list[str]:
        """The waiting tasks, once another has got through, or there is no other to try."""
        if self._in_a_row and not is_idle:
            return []
        released = self.waiting
        self.waiting = []
        return released
