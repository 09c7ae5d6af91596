"""Turn an XLSX workbook into rows of cells, with what is hidden, merged or not calculated."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import openpyxl
from lxml import etree
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from ..errors import Unreadable
from .grid import MAX_COLUMNS, MAX_ROWS, NO_VALUE, Grid, Merged, Row, Shown

MAX_UNZIPPED_BYTES = 300_000_000
_LAST_ROW = 1_048_576


def from_workbook(data: bytes, notices: list[str]) -> list[Grid]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNZIPPED_BYTES:
                raise Unreadable(f"it unpacks to more than {MAX_UNZIPPED_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            grids = []
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    grids.append(_grid(sheet))
                else:
                    notices.append(f"the hidden sheet {sheet.title!r} was not read")
            return grids
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"it is not a readable XLSX workbook: {error}") from None


@dataclass
class _Outline:
    """What openpyxl does not tell of a sheet when it reads one row at a time."""

    filled: set[int] = field(default_factory=set)
    width: int = 0
    hidden: set[int] = field(default_factory=set)
    uncalculated: set[tuple[int, int]] = field(default_factory=set)
    merged: list[Merged] = field(default_factory=list)

    def add_row(self, number: int, row: Any) -> None:
        if row.get("hidden") in ("1", "true") or float(row.get("ht", 15)) < 2:
            self.hidden.add(number)
        column = 0
        for cell in row:
            column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
            if not len(cell):  # it has only a style
                continue
            self.filled.add(number)
            self.width = max(self.width, column)
            is_formula = cell.find("{*}f") is not None
            # Only a formula that gives text can have nothing as its saved value.
            if is_formula and cell.get("t") != "str" and not cell.findtext("{*}v"):
                self.uncalculated.add((number, column))
        if self.width > MAX_COLUMNS or len(self.filled) > MAX_ROWS:
            raise Unreadable(
                f"it has more than {MAX_ROWS:,} rows or {MAX_COLUMNS} columns; split it"
            )


def _outline(sheet: Any) -> _Outline:
    outline = _Outline()
    last = 0
    tags = ("{*}row", "{*}mergeCell")
    with sheet._get_source() as source:
        for _, element in etree.iterparse(source, tag=tags, resolve_entities=False):
            if element.tag.endswith("mergeCell"):
                left, top, _, bottom = range_boundaries(element.get("ref"))
                if left and top and bottom and bottom > top:
                    outline.merged.append(Merged(left - 1, top, bottom))
            else:
                number = int(float(element.get("r", last + 1)))
                if not last < number <= _LAST_ROW:
                    raise Unreadable(f"the sheet {sheet.title!r} has a row {number:,} out of place")
                outline.add_row(number, element)
                last = number
            element.clear()
    return outline


def _grid(sheet: Any) -> Grid:
    outline = _outline(sheet)
    struck_out = set[int]()

    def rows() -> Iterator[Row]:
        # The size that a sheet states may be wrong, so the outline's is used.
        size = {"min_row": 1, "max_row": max(outline.filled), "max_col": outline.width}
        for number, cells in enumerate(sheet.iter_rows(min_col=1, **size), 1):
            if number not in outline.filled:
                continue
            values = [
                NO_VALUE if (number, column) in outline.uncalculated else _value(cell)
                for column, cell in enumerate(cells, 1)
            ]
            if any(cell.value is not None and cell.font.strike for cell in cells):
                struck_out.add(number)
            if any(value not in (None, "") for value in values):
                yield number, values

    found = list(rows()) if outline.filled else []
    hidden = outline.hidden | struck_out
    return Grid(found, sheet.title, hidden=hidden, merged=outline.merged, epoch=sheet.parent.epoch)


def _value(cell: Any) -> Any:
    if type(cell.value) not in (int, float):
        return cell.value
    # A spreadsheet keeps 15 digits; the rest of a float is noise.
    value = Decimal(cell.value if isinstance(cell.value, int) else f"{cell.value:.15g}")
    return value if cell.number_format == "General" else Shown(value, cell.number_format)
