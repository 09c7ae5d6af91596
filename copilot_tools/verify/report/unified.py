"""Show how a text of several lines has changed, as a unified diff."""

import difflib
import re
from html import escape
from typing import Any

from ..._text import printable, shorten
from ..diff.differ import Difference
from ..diff.values import ABSENT

_MOST_LINES_COMPARED = 20_000
_MOST_LINES_SHOWN = 40
_WIDTH = 500
_COLOURS = {"+": "background:#1f9d5526", "-": "background:#d6454526", "@": "opacity:.6"}


def is_text(value: Any) -> bool:
    """Whether a diff can have this on one side."""
    return value is ABSENT or (isinstance(value, str) and value.count("\n") <= _MOST_LINES_COMPARED)


def unified_diff(d: Difference) -> list[str]:
    """The diffs from the start and from what was expected, where those are at hand."""
    lines = _diff("was", d.start, d.actual)
    if d.kind != "side_effect":
        lines += _diff("expected", d.expected, d.actual)
    return lines


def _diff(label: str, old: Any, new: Any) -> list[str]:
    if not is_text(old) or not is_text(new):
        return []
    texts = ["" if value is ABSENT else value for value in (old, new)]
    if not any("\n" in text for text in texts):
        return []
    old_lines, new_lines = (re.findall(r".*\n|.+", text) for text in texts)
    lines = []
    for line in difflib.unified_diff(old_lines, new_lines, label, "now"):
        lines.append(shorten(line.removesuffix("\n").replace("\t", "    "), _WIDTH))
        if not line.endswith("\n"):
            lines.append("\\ No newline at end of file")
    if (cut := len(lines) - _MOST_LINES_SHOWN) > 0:
        return [*lines[:_MOST_LINES_SHOWN], f"… and {cut} more lines"]
    return lines


def diff_as_html(title: str, lines: list[str]) -> str:
    spans = []
    for line in lines:
        is_header = line in ("--- was", "--- expected", "+++ now")
        style = _COLOURS.get("@" if is_header else line[0], "")
        spans.append(f'<span style="display:block;{style}">{escape(printable(line))}</span>')
    style = "margin:2px 0;padding:4px;border:1px solid #8884;white-space:pre-wrap"
    return (
        f'<p style="margin:8px 0 2px">{escape(printable(title))}</p>'
        f'<pre style="{style};overflow-wrap:anywhere">{"".join(spans)}</pre>'
    )
