"""Python objects, and functions that return data, as worlds."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..values import plain
from .base import World


class ObjectWorld(World):
    """An object that the tools change in place."""

    def snapshot(self) -> Any:
        return plain(self.target)

    def copy(self) -> AbstractContextManager[World]:
        return nullcontext(ObjectWorld(copy.deepcopy(self.target)))


class FunctionWorld(World):
    """Whatever a function of no arguments returns."""

    def snapshot(self) -> Any:
        return plain(self.target())
