"""Which attempts on a journal are under way side by side, and so could write each other's rows."""

from contextlib import suppress
from itertools import count

from .._errors import SetupError
from ..tasks.records import TaskRecord
from ..verify.worlds.recording import Recording


class Peers:
    """The attempts of one run, by their tasks' idempotency keys. Threads may share it."""

    def __init__(self) -> None:
        self.open: dict[str, Recording | None] = {}
        """Those that are running or paused. One from an earlier run has no recording yet."""
        self._clock = count()
        self._joined_at: dict[str, int] = {}
        self._left_at: dict[str, int] = {}
        self._last_left = -1

    def join(self, key: str, recording: Recording | None = None) -> None:
        self.open[key] = recording
        self._joined_at[key] = next(self._clock)

    def leave(self, key: str) -> None:
        if key in self.open:
            self._left_at[key] = self._last_left = next(self._clock)
            del self.open[key]

    def was_beside(self, key: str, task: TaskRecord) -> bool:
        """Whether the attempt with this key has been under way since the task's began."""
        began = self._joined_at[task["idempotency_key"]]
        return key in self.open or self._left_at.get(key, -1) > began

    def overlapped(self, task: TaskRecord) -> bool:
        """Whether any other attempt has been."""
        return len(self.open) > 1 or self._last_left > self._joined_at[task["idempotency_key"]]

    def writing(self) -> list[str]:
        """Those that may have written something which has not been checked yet."""
        found = []
        for key, recording in self.open.copy().items():
            with suppress(SetupError):  # it has just been undone and begun again
                if recording is None or recording.has_writes():
                    found.append(key)
        return found
