"""What every layer may know of an effect. `attempts/effects/` holds, checks and sends its calls."""

from contextvars import ContextVar
from typing import Any

EFFECTS = "<effects>"
"""The first key in the path of each call."""
MARK = "__effect__"
"""The attribute that leads from a decorated function, or a tool, to its `Effect`."""

replayed_calls = ContextVar[list[tuple[str, Any]] | None]("replayed_calls", default=None)
"""During a replay: the name and the arguments of each call, none of which is ever sent."""


def effect_of(given: Any) -> Any:
    """The `Effect` of a decorated function or tool, also inside a tool made of that, or `None`."""
    holders = (given, getattr(given, "func", None), getattr(given, "coroutine", None))
    return next((found for holder in holders if (found := getattr(holder, MARK, None))), None)
