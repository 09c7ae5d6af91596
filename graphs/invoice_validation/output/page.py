"""The result as one HTML page that needs no other file."""

from decimal import Decimal
from pathlib import Path

import jinja2

from ..result import VERIFIED, Result
from .text import details, lines, printable


def _as_text(value: object) -> str:
    return "" if value is None else "\n".join(map(printable, str(value).split("\n")))


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_as_text
    )
    environment.filters["money"] = lambda amount: f"{Decimal(amount):,.2f}"
    environment.filters |= {"details": details, "lines": lines}
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(result=result, verified=VERIFIED)
