"""The decimal mark, and the order of day and month, are decided for a column and never a cell.

All of the column's values decide, and then the columns like it. Dates with dots are day first.
Where doubt remains, the run stops and names the option that settles it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import CannotRun
from .values import text_of

_Cell = tuple[int, Any, dict[str, Any]]
"""Its line, its content, and its value under each convention."""
_Column = Sequence[_Cell]


def _adds_up(columns: Mapping[str, _Column], mark: str) -> bool:
    """Whether net and tax make the total in every row, if `mark` is the decimal mark."""
    net, tax, total = (
        {line: readings.get(mark, 0) for line, _, readings in columns.get(name, ())}
        for name in ("net", "tax", "total")
    )
    return bool(net and total) and all(net.get(n, 0) + tax.get(n, 0) == total[n] for n in total)


@dataclass(frozen=True)
class Convention:
    choices: Sequence[str]
    given: str | None
    flag: str

    def choose(self, column: _Column, all_columns: Mapping[str, _Column], where: str) -> str:
        """The user's word, else the column's own evidence, else that of the columns like it."""
        if self.given:
            return self.given
        option = " or ".join(f"{self.flag} {choice}" for choice in self.choices)
        shown = _evidence(column, self.choices)
        if len(shown) > 1:
            raise CannotRun(f"{where}: {' and '.join(shown.values())} disagree. Use {option}.")
        doubtful = [
            (line, cell)
            for line, cell, readings in column
            if len({readings[choice] for choice in self.choices if choice in readings}) > 1
        ]
        shown = shown or _evidence(
            (c for other in all_columns.values() for c in other), self.choices
        )
        if doubtful and len(shown) != 1:
            # Nobody writes the month first with dots.
            if "dmy" in self.choices and all("." in str(cell)[:3] for _, cell in doubtful):
                return "dmy"
            # Nor pounds or dollars with a decimal comma.
            if "." in self.choices and all(re.search("[£$].*,", str(c)) for _, c in doubtful):
                return "."
            if len(fitting := [c for c in self.choices if _adds_up(all_columns, c)]) == 1:
                return fitting[0]
            line, cell = doubtful[0]
            raise CannotRun(
                f"{where}: {text_of(cell)!r} on line {line} can be read in two ways, and no other "
                f"value settles it. Use {option}."
            )
        return next(iter(shown), self.choices[0])


def _evidence(column: Iterable[_Cell], choices: Iterable[str]) -> dict[str, str]:
    """For each convention, the first cell that only it can explain."""
    shown: dict[str, str] = {}
    for line, cell, readings in column:
        possible = [choice for choice in choices if choice in readings]
        if len(possible) == 1:
            shown.setdefault(possible[0], f"{text_of(cell)!r} on line {line}")
    return shown
