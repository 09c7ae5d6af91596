"""Record each task's own writes to a SQL database, so that they can be checked and undone."""

from .._extras import require

require("sqlalchemy", "sql")

from .._refused import Refused
from .errors import UndoConflict
from .world import Journal

__all__ = ["Journal", "Refused", "UndoConflict"]
