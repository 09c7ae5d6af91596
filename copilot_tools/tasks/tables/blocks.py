"""The parts of a page, each of which shows itself as text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ..._text import html_table, printable, shorten

_MARK = "!"
"""It starts a line that needs a closer look."""
_MARKED = "background:#f59e0b40;font-weight:600"
_NO_MATHEMATICS = 'class="tex2jax_ignore mathjax_ignore"'


@dataclass(frozen=True)
class Heading:
    text: str

    def as_text(self) -> str:
        return f"\n{printable(self.text)}"

    def as_html(self) -> str:
        style = "margin:14px 0 4px;font-weight:600"
        return f'<div {_NO_MATHEMATICS} style="{style}">{escape(printable(self.text))}</div>'


@dataclass(frozen=True)
class Line:
    text: str
    depth: int = 0
    is_marked: bool = False
    is_code: bool = False

    def as_text(self) -> str:
        indent = "  " * self.depth
        return (_MARK + indent[1:] if self.is_marked else indent) + printable(self.text)

    def as_html(self) -> str:
        style = f"padding:1px 6px 1px {self.depth * 12}px;white-space:pre-wrap"
        style += ";overflow-wrap:anywhere"
        if self.is_code:
            style += ";font-family:monospace"
        if self.is_marked:
            style += f";{_MARKED}"
        return f'<div {_NO_MATHEMATICS} style="{style}">{escape(printable(self.text))}</div>'


@dataclass(frozen=True)
class Table:
    """With `cuts`, long cells are shortened. `marked` holds cells by row and column."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    cuts: bool = False
    marked: frozenset[tuple[int, int]] = frozenset()
    depth: int = 0

    def as_text(self) -> str:
        rows = [
            [printable(shorten(cell, 48) if self.cuts else cell) for cell in row]
            for row in (self.header, *self.rows)
        ]
        for row, column in self.marked:
            rows[row + 1][column] += f" {_MARK}"
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        marked_rows = {row + 1 for row, _ in self.marked}
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join(
            Line(line, self.depth, number in marked_rows).as_text()
            for number, line in enumerate(lines)
        )

    def as_html(self) -> str:
        rows = [[shorten(cell, 200) if self.cuts else cell for cell in row] for row in self.rows]
        return html_table(self.header, rows, dict.fromkeys(self.marked, _MARKED))


Block = Heading | Line | Table


@dataclass(frozen=True, repr=False)
class Page:
    blocks: Sequence[Block]

    def __repr__(self) -> str:
        return "\n".join(block.as_text() for block in self.blocks).lstrip("\n")

    def _repr_html_(self) -> str:
        return "".join(block.as_html() for block in self.blocks)
