"""Which attempts on a journal are under way side by side, and so could write each other's rows."""

from contextlib import suppress
from itertools import count

from .._errors import SetupError
from ..verify.worlds.recording import Recording


class Peers:
    """The attempts of one run, by their tasks' idempotency keys. Threads may share it."""

    def __init__(self) -> None:
        self.open: dict[str, Recording | None] = {}
        """Those that are running or paused. One from an earlier run has no recording yet."""
        self._clock = count()
        self._left_at = dict[str, int]()
        self._last_left = -1

    def join(self, key: str, recording: Recording | None = None) -> int:
        """Count an attempt in, and give the moment of that."""
        self.open[key] = recording
        return next(self._clock)

    def leave(self, key: str) -> None:
        if key in self.open:
            self._left_at[key] = self._last_left = next(self._clock)
            del self.open[key]

    def was_there(self, key: str | None, since: int) -> bool:
        return key in self.open or self._left_at.get(key or "", -1) > since

    def overlapped(self, since: int) -> bool:
        return len(self.open) > 1 or self._last_left > since

    def writing(self) -> list[str]:
        """Those that may have written something which has not been checked yet."""
        found = []
        for key, recording in self.open.copy().items():
            with suppress(SetupError):  # it has just been undone and begun again
                found += [key] if recording is None or recording.has_writes() else []
        return found
