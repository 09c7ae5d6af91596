"""Bring an error back from another process with its class and its meaning.

Many errors cannot be unpickled, such as OpenAI's and httpx's, and that breaks a whole process pool.
Pickle also drops the cause and the traceback, from which an error is read.
"""

import pickle
import traceback
from typing import Any, NamedTuple, Self

from .._services.reading import READING, Reading, read_error
from .._services.wrapping import described


class SentError(NamedTuple):
    """An error in a form that can always be pickled."""

    whole: Exception | None
    """The error itself, if it can be pickled, or else a stand-in if its class cannot."""
    parts: tuple[type[Exception], tuple[Any, ...], dict[str, Any]] | None
    """Otherwise its class, and the arguments and attributes that can be pickled."""
    members: list["SentError"]
    """The errors inside it, if it is a group."""
    reading: Reading
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        trace = "".join(traceback.format_tb(error.__traceback__))
        sent = cls(None, None, [], read_error(error), trace)
        if isinstance(error, ExceptionGroup):
            return sent._replace(members=[cls.of(member) for member in error.exceptions])
        if not pickling_error(error):
            return sent._replace(whole=error)
        args = tuple(repr(arg) if pickling_error(arg) else arg for arg in error.args)
        attributes = {name: v for name, v in vars(error).items() if not pickling_error(v)}
        in_parts = sent._replace(parts=(type(error), args, attributes))
        try:
            str(pickle.loads(pickle.dumps(in_parts)).restored())
        except Exception:
            return sent._replace(whole=RuntimeError(described(error)))
        return in_parts

    def restored(self) -> Exception:
        if self.parts:
            kind, args, attributes = self.parts
            error = kind.__new__(kind)  # its `__init__` may need what was left behind
            error.args = args
            vars(error).update(attributes)
        elif self.members:
            error = ExceptionGroup("in a worker", [member.restored() for member in self.members])
        else:
            assert self.whole is not None
            error = self.whole
        vars(error)[READING] = self.reading
        vars(error).setdefault("__notes__", []).append(self.trace)
        return error


def pickling_error(value: Any) -> Exception | None:
    """Why the value cannot be sent to another process, if it cannot."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception as error:
        return error
    return None
