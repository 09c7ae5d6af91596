"""Make users' text safe and short enough to show."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

# Control characters, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that cannot move a terminal's cursor or forge another line."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def some(items: Sequence[str], limit: int = 5) -> str:
    """The first few items, quoted, and a count of the rest."""
    shown = ", ".join(f'"{printable(shorten(item, 80))}"' for item in items[:limit])
    return shown + (f" and {len(items) - limit} more" if len(items) > limit else "")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    styles: Mapping[tuple[int, int], str] | None = None,
) -> str:
    """`styles` has more CSS for some cells, by row and column."""

    def cell(tag: str, text: str, place: tuple[int, int]) -> str:
        # Inline styles, because notebook viewers strip style sheets.
        style = "text-align:left;padding:4px 10px;border-bottom:1px solid #8884"
        if re.search(r"\S{30}", text):  # or a wide column would squeeze the others' words apart
            style += ";overflow-wrap:anywhere"
        if styles and place in styles:
            style += f";{styles[place]}"
        return f'<{tag} style="{style}">{escape(printable(text))}</{tag}>'

    def row(tag: str, cells: Sequence[str], number: int = -1) -> str:
        shown = (cell(tag, text, (number, column)) for column, text in enumerate(cells))
        return f"<tr>{''.join(shown)}</tr>"

    body = "".join(row("td", cells, number) for number, cells in enumerate(rows))
    # The classes stop Jupyter from typesetting "$5 … $6" as mathematics.
    return (
        '<table class="tex2jax_ignore mathjax_ignore" style="border-collapse:collapse;margin:0">'
        f"<thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"
    )
