"""Keep the texts of files out of checkpoints, and at hand for as long as this process runs."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from ...diff.details import LEFT_OUT
from ...diff.differ import Difference
from ...diff.values import Digest, details_of, with_details
from ...report.redaction import REDACTED
from ...report.result import Report
from ..base import World
from .listing import MAX_HELD_BYTES


def digest_of(text: str) -> Digest:
    data = text.encode(errors="surrogatepass")
    return Digest(hashlib.blake2b(data, digest_size=16).hexdigest(), len(data))


class Texts:
    """The latest texts that were stored as digests."""

    def __init__(self) -> None:
        self._known: dict[Digest, str] = {}

    def without_texts(self, state: Any, expected: Mapping[str, Any]) -> Any:
        """A snapshot with a digest in place of the text of each file that need not change."""
        digests = {
            name: digest_of(content)
            for name, content in state.items()
            if isinstance(content, str) and expected.get(name, content) == content
        }
        self._remember({digest: state[name] for name, digest in digests.items()})
        details = {name: item for name, item in details_of(state).items() if name != LEFT_OUT}
        return with_details({**state, **digests}, details)

    def _remember(self, texts: dict[Digest, str]) -> None:
        room = MAX_HELD_BYTES - sum(digest.size for digest in texts)
        for digest, text in self._known.items():
            if digest not in texts and digest.size <= room:
                texts[digest] = text
                room -= digest.size
        self._known = texts  # replaced whole, since other threads may be reading it

    def with_texts(self, stored: Any, now: Any) -> Any:
        """A stored snapshot with each text that is remembered, or that its file still has."""
        known = self._known
        texts = {}
        for name, content in stored.items():
            if not isinstance(content, Digest):
                continue
            if content in known:
                texts[name] = known[content]
            elif isinstance(now.get(name), str) and digest_of(now[name]) == content:
                texts[name] = now[name]
        return with_details({**stored, **texts}, details_of(stored))


def texts_of(world: World) -> Texts:
    """The texts that are kept for a world, for as long as it lives."""
    return cast(Texts, vars(world).setdefault("_texts", Texts()))


def without_side_effect_texts(report: Report) -> Report:
    """A folder's report for a checkpoint, with texts only of the files that had to change."""

    def stored(value: Any) -> Any:
        return digest_of(value) if isinstance(value, str) and value != REDACTED else value

    def without_texts(d: Difference) -> Difference:
        if d.kind != "side_effect" or len(d.path) != 1:
            return d
        return replace(
            d, start=stored(d.start), expected=stored(d.expected), actual=stored(d.actual)
        )

    return replace(report, differences=list(map(without_texts, report.differences)))
