"""Python objects, and functions that return data, as worlds."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..._steps import awaited
from ..diff.values import snapshot_of
from ..spec import Spec
from .base import World


class ObjectWorld(World):
    """An object that the tools change in place."""

    def snapshot(self) -> Any:
        return snapshot_of(self.target)

    def copy(self) -> AbstractContextManager[World]:
        return nullcontext(ObjectWorld(copy.deepcopy(self.target)))

    def _read_parts(self, spec: Spec, goals: Sequence[Any]) -> list[Any]:
        return [self.target] * len(goals)  # in place: a copy for each task would be quadratic


class FunctionWorld(World):
    """Whatever a plain or an async function of no arguments returns, which may be from an API."""

    lag = 3.0

    def snapshot(self) -> Any:
        return snapshot_of(awaited(self.target()))
