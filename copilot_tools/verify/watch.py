"""Watch a world while work is done on it. Task checks, runs, replay and trials all use this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .changes import own_paths
from .diff import Differ
from .encoding import pack, unpack
from .spec import Spec
from .worlds.base import World
from .worlds.objects import ObjectWorld


@dataclass(frozen=True)
class Watch:
    """A world, and what it held before the work.

    Begin a watch, `save` it if it must outlive the process, and ask for `before_and_after`. It
    holds no lock or connection, so it ends when it is dropped.
    """

    world: World
    start: Any
    partial: bool = False
    """Whether only the paths that a spec's `changes` name are watched."""

    @classmethod
    def begin(cls, world: World) -> "Watch":
        """Begin to watch all of `world`."""
        return cls(world, world.snapshot())

    @classmethod
    def begin_each(cls, world: World, specs: Sequence[Spec]) -> list["Watch"]:
        """Begin a watch for each spec, on only the paths that its `changes` name."""
        return [cls(world, start, partial=True) for start in _read_paths(world, specs)]

    def before_and_after(self, spec: Spec) -> tuple[Any, Any]:
        """What is watched, as it was when the watch began and as it is now."""
        now = _read_paths(self.world, [spec])[0] if self.partial else self.world.snapshot()
        return self.start, now

    def save(self) -> str:
        """The watch as text for a checkpoint."""
        return pack([self.partial, self.start])

    @classmethod
    def load(cls, world: World, saved: str) -> "Watch":
        """Go on with a watch that `save` stored."""
        partial, start = unpack(saved)
        return cls(world, start, partial)


def _read_paths(world: World, specs: Sequence[Spec]) -> list[Any]:
    # An object is read in place: copying all of it for each task would be quadratic.
    now = world.target if isinstance(world, ObjectWorld) else world.snapshot()
    return [own_paths(now, spec.changes, Differ(spec).matches) for spec in specs]
