"""Watch a world while work is done on it. Task checks, runs, replay and trials all use this.

A `Watch` compares snapshots. A `Recording` is the other kind of watch, and `load_watch` gives
either. Both answer `observe`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._errors import SetupError
from ...migrations.starts import upgrade_tables, upgrade_watch
from ..diff.differ import Differ
from ..diff.rebase import rebase
from ..expect.encoding import pack, unpack
from ..expect.footprint import cut_down
from ..report.redaction import Redactor, new_salt, reveal
from ..spec import Spec
from .base import World
from .recording import Observation, Recording, RecordingWorld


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
    version: int = 2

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
        if self.version == 1 and not self.partial:
            start = upgrade_tables(start, now, *self.world._parts_and_attached())
        # Version 1 stored the whole of a list of which a task named one item.
        return cut_down(start, spec.changes, Differ(spec)) if self.partial else start, now

    @property
    def can_rest(self) -> bool:
        """Whether its start can be compared with a whole snapshot of today."""
        return not self.partial and self.version > 1

    def rest(self, redactor: Redactor) -> tuple[str, str]:
        """This watch and one that begins now, both saved, for when the work stops for a while."""
        left = Watch.begin(self.world)
        salt = new_salt()  # one for both, so that a redacted value has the same digest in each
        start = reveal(self.start, left.start) if self.has_hidden else self.start
        return replace(self, start=start).save(redactor, salt), left.save(redactor, salt)

    def rebased(self, left: "Watch") -> "Watch":
        """This watch, blind to what others have changed since the work came to `rest`."""
        now = self.world.snapshot()
        start, rested = (reveal(w.start, now) if w.has_hidden else w.start for w in (self, left))
        return replace(self, start=rebase(start, rested, now))

    def observe(self, spec: Spec, goals: Sequence[Any]) -> Observation:
        """As `before_and_after`. A snapshot holds all that `goals` could name."""
        return Observation(*self.before_and_after(spec))

    def save(self, redactor: Redactor, salt: str = "") -> str:
        """The watch as text for a checkpoint, without the values that `redactor` covers."""
        return pack([self.partial, redactor.hide(self.start, salt), bool(redactor)])

    @classmethod
    def load(cls, world: World, saved: str) -> "Watch":
        """Go on with a watch that `save` stored."""
        refuse_recording(saved)
        partial, start, has_hidden, version = upgrade_watch(unpack(saved))
        return cls(world, start, partial, has_hidden, version)


def save_recording(recording: Recording, *, strict: bool = True) -> str:
    """A recording as text for a checkpoint. It is JSON, which a saved `Watch` never is."""
    return json.dumps({**recording.save(), "strict": strict})


def is_recording(saved: str) -> bool:
    """Whether a saved watch is a journal's recording."""
    return saved.startswith("{")


def load_recording(world: World | None, saved: str) -> Recording | None:
    """Go on with a recording, if `saved` is one and `world` is a journal."""
    if isinstance(world, RecordingWorld) and is_recording(saved):
        return world._resume(json.loads(saved))
    return None


def load_watch(world: World, saved: str) -> Watch | Recording:
    """Go on with a watch of either kind."""
    return load_recording(world, saved) or Watch.load(world, saved)


def refuse_recording(saved: str) -> None:
    """Raise if work that was begun on a journal is about to be ended without it."""
    if is_recording(saved):
        raise SetupError(
            "This work was begun on a journal, and is being ended by a part of the graph that has "
            "another `world`, or none. Give every part that ends tasks the same journal."
        )


def is_strict(saved: str) -> bool:
    """Whether work that names no changes must leave the world as it was."""
    return not is_recording(saved) or bool(json.loads(saved)["strict"])


def _read_paths(world: World, specs: Sequence[Spec]) -> list[Any]:
    states = world._read_parts([spec.changes for spec in specs], exact=not specs[0].ignored)
    return [cut_down(s, spec.changes, Differ(spec)) for s, spec in zip(states, specs, strict=True)]
