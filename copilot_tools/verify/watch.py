"""Watch a world while work is done on it. Task checks, runs, replay and trials all use this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .diff import Differ
from .encoding import pack, unpack
from .footprint import cut_down
from .redaction import Redactor, reveal
from .spec import Spec
from .worlds.base import World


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
    has_hidden: bool = False
    """Whether `start` holds digests in place of redacted values."""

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
        start = reveal(self.start, now) if self.has_hidden else self.start
        # Version 1 stored the whole of a list of which a task named one item.
        return cut_down(start, spec.changes, Differ(spec)) if self.partial else start, now

    def save(self, redactor: Redactor) -> str:
        """The watch as text for a checkpoint, without the values that `redactor` covers."""
        return pack([self.partial, redactor.hide(self.start), bool(redactor)])

    @classmethod
    def load(cls, world: World, saved: str) -> "Watch":
        """Go on with a watch that `save` stored."""
        partial, start, *has_hidden = unpack(saved)
        return cls(world, start, partial, *has_hidden)


def _read_paths(world: World, specs: Sequence[Spec]) -> list[Any]:
    states = world._read_parts([spec.changes for spec in specs], exact=not specs[0].ignored)
    return [cut_down(s, spec.changes, Differ(spec)) for s, spec in zip(states, specs, strict=True)]
