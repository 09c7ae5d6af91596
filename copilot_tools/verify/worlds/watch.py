"""Watch a world while work is done on it. Task checks, runs, replay and trials all use this.

A `Watch` compares snapshots. A `Recording` is the other kind of watch, and `load_watch` gives
either. Both answer `observe`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._errors import SetupError, refuse_newer
from ...migrations.starts import upgrade_schema, upgrade_tables, upgrade_watch
from ..diff.details import SCHEMA, is_folder
from ..diff.differ import Differ
from ..diff.rebase import rebase
from ..diff.values import details_of, with_details
from ..expect.encoding import pack, unpack
from ..expect.footprint import cut_down
from ..report.redaction import Redactor, new_salt, reveal
from ..spec import Spec
from .base import World
from .folders.digests import texts_of
from .folders.named import files_in
from .recording import Observation, Recording, RecordingWorld

WATCH_VERSION = 3


@dataclass(frozen=True)
class Watch:
    """A world, and what it held before the work.

    Begin a watch, `save` it if it must outlive the process, and `observe` it after the work. It
    holds no lock or connection, so it ends when it is dropped.
    """

    world: World
    start: Any
    partial: bool = False
    """Whether only the paths that a spec's `changes` name are watched."""
    has_hidden: bool = False
    """Whether `start` holds digests in place of redacted values."""
    version: int = WATCH_VERSION

    @classmethod
    def begin(cls, world: World, spec: Spec, goals: Sequence[Any]) -> "Watch":
        """Begin to watch all of `world`."""
        return cls(world, world._read(spec, goals))

    @classmethod
    def begin_each(cls, world: World, specs: Sequence[Spec]) -> list["Watch"]:
        """Begin a watch for each spec, on only the paths that its `changes` name."""
        return [cls(world, start, partial=True) for start in _read_paths(world, specs)]

    def observe(self, spec: Spec, goals: Sequence[Any]) -> Observation:
        """What is watched, as it was when the watch began and as it is now."""
        if self.partial:
            (now,) = _read_paths(self.world, [spec])
            # Version 1 stored the whole of a list of which a task named one item.
            return Observation(cut_down(self._start_beside(now), spec.changes, Differ(spec)), now)
        now = self.world._read(spec, goals, self.start)
        return Observation(self._start_beside(now), now)

    def _start_beside(self, now: Any) -> Any:
        """The start, with what was not stored of it taken from today's snapshot."""
        start = reveal(self.start, now) if self.has_hidden else self.start
        if self.partial:
            return start
        if self.version == 1:
            start = upgrade_tables(start, now, *self.world._parts_and_attached())
        if self.version == 2 and SCHEMA in details_of(start):
            schema = upgrade_schema(details_of(start)[SCHEMA], details_of(now).get(SCHEMA, {}))
            start = with_details(start, {**details_of(start), SCHEMA: schema})
        return texts_of(self.world).with_texts(start, now) if is_folder(start) else start

    @property
    def can_rest(self) -> bool:
        """Whether its start can be compared with a whole snapshot of today."""
        return not self.partial and self.version > 1

    def rest(self, spec: Spec, goals: Sequence[Any], redactor: Redactor) -> tuple[str, str]:
        """This watch and one that begins now, both saved, for when the work stops for a while."""
        start, left, *_ = self.observe(spec, goals)
        salt = new_salt()  # one for both, so that a redacted value has the same digest in each
        return (
            Watch(self.world, start).save(goals, redactor, salt),
            Watch(self.world, left).save(goals, redactor, salt),
        )

    def rebased(self, left: "Watch", spec: Spec, goals: Sequence[Any]) -> "Watch":
        """This watch, blind to what others have changed since the work came to `rest`."""
        start, now, *_ = self.observe(spec, goals)
        return Watch(self.world, rebase(start, left._start_beside(now), now))

    def save(self, goals: Sequence[Any], redactor: Redactor, salt: str = "") -> str:
        """The watch as text for a checkpoint, without the values that `redactor` covers."""
        start = redactor.hide(self.start, salt)
        if is_folder(start):
            start = texts_of(self.world).without_texts(start, files_in(goals))
        return pack([self.partial, start, bool(redactor), WATCH_VERSION])

    @classmethod
    def load(cls, world: World, saved: str) -> "Watch":
        """Go on with a watch that `save` stored."""
        refuse_recording(saved)
        partial, start, has_hidden, version = upgrade_watch(unpack(saved))
        refuse_newer("A stored snapshot", version, WATCH_VERSION)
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
    states = world._read_parts(specs[0], [spec.changes for spec in specs])
    return [cut_down(s, spec.changes, Differ(spec)) for s, spec in zip(states, specs, strict=True)]
