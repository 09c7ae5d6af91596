"""The result as one HTML page that needs no other file."""

from decimal import Decimal
from pathlib import Path

import jinja2

from ..run import Result


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: "" if v is None else v,
    )
    environment.filters["money"] = lambda amount: (
        "" if amount is None else f"{Decimal(amount):,.2f}"
    )
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(result=result)
