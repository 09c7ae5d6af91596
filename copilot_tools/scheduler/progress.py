"""A progress bar for a terminal or a notebook."""

import sys
from collections.abc import Collection

from .._extras import require
from ..tasks.records import FAILED, FINISHED, TaskRecord

_LINE = "{n_fmt}/{total_fmt} |{bar}| {elapsed}, {remaining} left, {rate_noinv_fmt}{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 30


class ProgressBar:
    """Shows the counts, the rate, the time left and the tokens of a queue."""

    def __init__(self, records: Collection[TaskRecord]) -> None:
        is_notebook = _in_notebook()
        file = sys.stdout if is_notebook else sys.stderr  # A notebook shows stderr as an error.
        self._failed = sum(task["status"] in FAILED for task in records)
        self._tokens = sum(map(_tokens, records))
        self._bar = require("tqdm", "progress").tqdm(
            total=len(records),
            initial=sum(task["status"] in FINISHED for task in records),
            file=file,
            bar_format=_LINE,
            unit=" tasks",
            ncols=110 if is_notebook else None,
            dynamic_ncols=not is_notebook,
            mininterval=0.2 if is_notebook or file.isatty() else _SECONDS_BETWEEN_LOG_LINES,
            miniters=0,
            smoothing=0,
        )

    def count(self, before: TaskRecord | None, after: TaskRecord) -> None:
        """Take in a new task, or the end of an attempt."""
        self._bar.total += before is None
        self._tokens += _tokens(after) - (_tokens(before) if before else 0)
        if not before or before["status"] not in FINISHED:
            self._bar.n += after["status"] in FINISHED
            self._failed += after["status"] in FAILED

    def show(self, running: int, paused: int, waiting: int) -> None:
        counts = {"failed": self._failed, "running": running, "waiting": waiting, "paused": paused}
        parts = [f"{count:,} {name}" for name, count in counts.items() if count]
        self._bar.set_postfix_str(", ".join([*parts, f"{self._tokens:,} tokens"]), refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        self._bar.close()


def _in_notebook() -> bool:
    """Say whether a kernel runs this code. A program in a terminal can import IPython too."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _tokens(task: TaskRecord) -> int:
    usage = task.get("usage")
    return usage["input_tokens"] + usage["output_tokens"] if usage else 0
