"""The result as one HTML page that needs no other file."""

from pathlib import Path

import jinja2

from ..result import VERIFIED, Result, to_pay
from .text import details, lines


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: "" if v is None else v,
    )
    environment.filters["money"] = "{:,.2f}".format
    environment.filters |= {"details": details, "lines": lines, "to_pay": to_pay}
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(result=result, verified=VERIFIED)
