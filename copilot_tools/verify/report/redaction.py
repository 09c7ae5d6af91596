"""Keep the values at redacted paths out of reports, results, messages and checkpoints.

A value of three or more characters is also hidden wherever else it turns up in what we write. Keys
are shown. The user's own input, the model's and the tools' messages, and errors that are raised to
the caller are left alone. In a snapshot, a copy under another path is stored as it is.
"""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from urllib.parse import quote, quote_plus

from ..diff.paths import Path, Selector
from ..diff.values import (
    ABSENT,
    ATTRIBUTES,
    CLASSES,
    MAX_DEPTH,
    SCALARS,
    Expectation,
    Hidden,
    details_of,
    leaf_identity,
    opened,
    with_details,
)
from ..expect.matchers import NewRecords, OneOf, Where

REDACTED = "[redacted]"
# Shorter values turn up by chance in ordinary text.
_SHORTEST_IN_TEXT = 3


def _text(value: Any) -> str:
    identity = leaf_identity(value)
    if isinstance(identity, Decimal) and identity.is_finite() and abs(identity.adjusted()) < 400:
        digits = f"{identity:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return str(identity)


def new_salt() -> str:
    return secrets.token_hex(8)


def _digest(salt: str, text: str) -> str:
    data = text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, key=salt.encode(), digest_size=12).hexdigest()


class Redactor:
    """Path patterns, and the values that have been seen at them."""

    def __init__(self, patterns: Iterable[Selector], parent: "Redactor | None" = None) -> None:
        """A `parent` brings its patterns and what it has seen, and is left unchanged."""
        self.patterns: list[Selector] = [*patterns, *(parent.patterns if parent else ())]
        self._parent = parent
        # By salt and length. A value that we hold in the clear has no salt.
        self._seen: defaultdict[tuple[str, int], set[str]] = defaultdict(set)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def covers(self, path: Path) -> bool:
        """Whether `path` is at or under a redacted one."""
        prefixes = (path[:length] for length in range(len(path) + 1))
        return any(rule.selects(prefix) for prefix in prefixes for rule in self.patterns)

    def _map(self, value: Any, path: Path, change: Callable[[Any], Any], secret: bool) -> Any:
        """`value` with `change` applied to each redacted leaf."""
        secret = secret or any(rule.selects(path) for rule in self.patterns)
        if len(path) > MAX_DEPTH or (not secret and type(value) in SCALARS):
            return value
        if not secret and all((rule.depth or MAX_DEPTH) <= len(path) for rule in self.patterns):
            return value
        try:
            value = opened(value, path)
        except TypeError:  # under an ignore rule, or the diff will name it
            return value

        def inner(item: Any, *keys: Any) -> Any:
            return self._map(item, (*path, *keys), change, secret)

        details = dict(details_of(value))
        if ATTRIBUTES in details:
            details[ATTRIBUTES] = {k: inner(v, k) for k, v in details[ATTRIBUTES].items()}
        if CLASSES in details:
            details[CLASSES] = inner(details[CLASSES], CLASSES)
        if isinstance(value, dict):
            return with_details({k: inner(v, k) for k, v in value.copy().items()}, details)
        if isinstance(value, list):
            return with_details(type(value)(inner(v, i) for i, v in enumerate(value[:])), details)
        if isinstance(value, OneOf):
            return OneOf(*map(inner, value.options))
        if isinstance(value, NewRecords):
            records = (inner(record, "<new>") for record in value.records)
            return NewRecords(*records, changes=inner(value.changes))
        is_matcher = isinstance(value, Expectation) and not isinstance(value, Hidden)
        return change(value) if secret and value is not ABSENT and not is_matcher else value

    def learn(self, state: Any, path: Path = ()) -> None:
        """Note the redacted values in `state`, so that they are hidden wherever else they are."""

        def note(value: Any) -> Any:
            if isinstance(value, Hidden):
                self._seen[value.salt, value.length].add(value.digest)
            elif not isinstance(value, bool | None):
                text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
                # As it would be spelled in JSON, in a `repr` or in a URL, too.
                quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
                in_url = {escape(text, errors="replace") for escape in (quote, quote_plus)}
                for form in {text, _text(value), *(each[1:-1] for each in quoted), *in_url}:
                    self._seen["", len(form)].add(form)
            return value

        if self.patterns:
            self._map(state, path, note, self.covers(path))

    def scrub(self, text: str) -> str:
        """`text` without any value that has been seen at a redacted path."""
        pieces = []
        end = 0
        for begin, stop in sorted(self._spans(text)):
            if begin >= end:
                pieces += [text[end:begin], REDACTED]
            end = max(end, stop)
        return "".join([*pieces, text[end:]])

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans = self._parent._spans(text) if self._parent else []
        for (salt, length), seen in self._seen.items():
            for begin in range(len(text) - length + 1) if length >= _SHORTEST_IN_TEXT else ():
                window = text[begin : begin + length]
                if (_digest(salt, window) if salt else window) in seen:
                    spans.append((begin, begin + length))
        return spans

    def shown(self, value: Any, path: Path) -> Any:
        """A value of a report with nothing redacted left in it, under any path."""
        if value is ABSENT or (isinstance(value, Where) and self.scrub(repr(value)) == repr(value)):
            return value
        if self.covers(path) or isinstance(value, Hidden):
            return REDACTED
        if isinstance(value, dict):
            return {self.shown_key(k): self.shown(v, (*path, k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self.shown(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, OneOf):
            return OneOf(*(self.shown(option, path) for option in value.options))
        if isinstance(value, NewRecords):
            return NewRecords(*(self.shown(record, (*path, "<new>")) for record in value.records))
        scrubbed = self.scrub(str(value))
        return value if scrubbed == str(value) else scrubbed

    def shown_key(self, key: Any) -> Any:
        """A key of a report. It is hidden only if it repeats a redacted value."""
        return key if self.scrub(str(key)) == str(key) else self.scrub(str(key))

    def hide(self, state: Any, salt: str = "") -> Any:
        """`state` for a checkpoint, with a digest in place of each redacted value."""
        salt = salt or new_salt()

        def hidden(value: Any) -> Any:
            if isinstance(value, bool | Hidden | None):
                return value
            text = _text(value)
            return Hidden(salt, _digest(salt, text), len(text), isinstance(value, str))

        return self._map(state, (), hidden, False) if self.patterns else state


def reveal(stored: Any, present: Any) -> Any:
    """`stored` with each hidden value put back, if it is still somewhere in `present`.

    One that is not there has changed, so it may stay as a digest that equals nothing.
    """
    everything = Redactor([Selector("**")])
    leaves = list[Any]()
    found = dict[Hidden, Any]()
    everything._map(stored, (), leaves.append, True)
    shapes = {(leaf.salt, leaf.length) for leaf in leaves if isinstance(leaf, Hidden)}

    def note(value: Any) -> None:
        text = _text(value) if shapes else ""
        for salt, length in shapes:
            if length == len(text):
                found[Hidden(salt, _digest(salt, text), length, isinstance(value, str))] = value

    everything._map(present, (), note, True)
    return everything._map(stored, (), lambda v: found.get(v, v) if type(v) is Hidden else v, True)
