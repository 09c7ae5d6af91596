"""Turn the bytes of a CSV or JSON file into rows of cells."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any

from ..errors import Unreadable

MAX_ROWS = 200_000
MAX_COLUMNS = 500
HEADER_SEARCH_ROWS = 50
NO_VALUE = "#NOVALUE!"
"""It stands in a cell for a formula whose value was not saved."""
EPOCH = date(1899, 12, 30)

Row = tuple[int, list[Any]]
"""The row's number in the file, and its cells."""


@dataclass(frozen=True)
class Shown:
    """A number cell whose format adds something: leading zeros, or a currency."""

    value: Decimal
    number_format: str


@dataclass(frozen=True)
class Merged:
    """One cell that covers several rows of a column."""

    column: int
    top: int
    bottom: int


@dataclass(frozen=True)
class Grid:
    rows: list[Row]
    sheet: str | None = None
    has_lines: bool = False
    """Whether the file itself says that each row is a line of an invoice."""
    hidden: Collection[int] = ()
    """The rows that are hidden or struck out."""
    merged: Sequence[Merged] = ()
    epoch: date = EPOCH
    """The day from which a workbook counts its dates."""
    understood: Collection[int] = ()
    """The columns of which the file's format says that they change nothing."""


def signs_of_pasting(text: str) -> str:
    """For an error's message, what a word processor or a chat has left in the text."""
    if re.search("[“”„‘’]", text):
        return " It has curly quotes; type plain ones."
    if re.search("[\xa0\u200b\u202f]", text):
        return " It has non-breaking or invisible spaces; type plain ones."
    return ""


def decode(data: bytes, encoding: str | None) -> str:
    """By byte-order mark, else UTF-8, else Windows-1252. Statistical guessers garble `£`."""
    guesses = [encoding] if encoding else [json.detect_encoding(data), "cp1252"]
    for guess in guesses:
        try:
            text = data.decode(guess).lstrip("\ufeff")
        except UnicodeDecodeError:
            if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                break
        else:
            text = text.rstrip("\0\x1a")
            if "\0" in text:
                line = text.count("\n", 0, text.index("\0")) + 1
                raise Unreadable(f"line {line} has a NUL byte, so it is damaged or is not text")
            if text.lstrip().startswith("```"):
                raise Unreadable(
                    "it starts with a code fence (```), as if pasted; delete the fences"
                )
            return text
    raise Unreadable("it is not text in UTF-8, UTF-16 or Windows-1252; try --encoding")


def from_text(text: str, score: Callable[[list[Any]], int]) -> Grid:
    """The separator is the one that gives the best header, as `score` judges it."""
    declared = re.match(r'"?sep=(.)"?\s*[\r\n]', text)

    def rows(separator: str, strict: bool) -> Iterator[Row]:
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, list(cells)
                line = reader.line_num + 1
        except csv.Error as error:
            # Text after a closing quote is harmless. A quote that never closes swallows rows.
            if strict and "expected after" not in str(error):
                raise Unreadable(f"line {line}: a quote is not closed, or a cell is huge") from None
            if strict:
                raise

    def best_header(separator: str) -> tuple[int, int]:
        top = islice(rows(separator, strict=False), HEADER_SEARCH_ROWS)
        return max(((score(cells), len(cells)) for _, cells in top), default=(0, 0))

    separator = declared[1] if declared else max(",;\t|", key=best_header)
    try:
        return Grid(_limited(rows(separator, strict=True)))
    except csv.Error:
        lenient = _limited(rows(separator, strict=False))
        for line, cells in lenient:
            if any("\n" in cell and separator in cell for cell in cells):
                raise Unreadable(f"line {line}: a quote is not closed") from None
        return Grid(lenient)


def _limited(rows: Iterator[Row]) -> list[Row]:
    kept = list(
        islice((row for row in rows if any(c not in (None, "") for c in row[1])), MAX_ROWS + 1)
    )
    if len(kept) > MAX_ROWS or any(any(cells[MAX_COLUMNS:]) for _, cells in kept):
        raise Unreadable(f"it has more than {MAX_ROWS:,} rows or {MAX_COLUMNS} columns; split it")
    return kept


def from_json(text: str) -> Grid:
    """A list of objects, an object that holds one such list, or one object a line."""
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, object_pairs_hook=_object)
    documents = []
    position = 0
    line = 1
    try:
        while gap := re.compile(r"\s*(?=\S)").match(text, position):
            line += text.count("\n", position, gap.end())
            document, position = decoder.raw_decode(text, gap.end())
            documents.append((line, document))
            line += text.count("\n", gap.end(), position)
        name = None
        if len(documents) == 1:
            name = _name_of_list(documents[0][1])
            documents = list(enumerate(_records(documents[0][1]), 1))
        flat = [(number, row) for number, record in documents for row in _flatten(record, number)]
    except ValueError as error:
        raise Unreadable(f"it is not valid JSON: {error}.{signs_of_pasting(text)}") from None
    except RecursionError:
        raise Unreadable("its JSON is nested too deeply") from None
    header = list(dict.fromkeys(key for _, row in flat for key in row))
    if len(header) > MAX_COLUMNS:
        raise Unreadable(f"it has more than {MAX_COLUMNS} different keys")
    rows = _limited((number, [row.get(key) for key in header]) for number, row in flat)
    return Grid([(0, header), *rows], name, has_lines=any(_lines_key(r) for _, r in documents))


def _name_of_list(document: Any) -> str | None:
    """The key of the only list in an object, which is to that list as a sheet's name."""
    lists = [k for k, v in document.items() if type(v) is list] if type(document) is dict else []
    return lists[0] if len(lists) == 1 else None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice in one object")
    return found


def _lines_key(record: dict[str, Any]) -> str | None:
    names = r"(invoice|line)?[ _]?(lines|items)|positionen|l[ií]neas|lignes"
    return next(
        (k for k, v in record.items() if type(v) is list and re.fullmatch(names, k, re.I)), None
    )


def _records(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    tables = [key for key, value in document.items() if type(value) is list and value]
    tables = [key for key in tables if isinstance(document[key][0], dict)]
    is_one_invoice = any(re.search("supplier|vendor|number", key, re.I) for key in document)
    if not tables or (is_one_invoice and _lines_key(document)):
        only = next(iter(document.values())) if len(document) == 1 else None
        return _records(only) if isinstance(only, dict | list) else [document]
    if len(tables) > 1 and "invoices" not in tables:
        raise Unreadable(f"it holds several lists, {tables}; name the right one 'invoices'")
    return list(document["invoices" if "invoices" in tables else tables[0]])


def _flatten(record: Any, number: int) -> list[dict[str, Any]]:
    if not isinstance(record, dict):
        raise Unreadable(f"item {number} is not a JSON object")
    lines_key = _lines_key(record)

    def fields(value: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, item in value.items():
            if isinstance(item, dict):
                flat |= fields(item, f"{prefix}{key} ")
            elif not isinstance(item, list):
                flat[prefix + key] = item
            elif prefix or key != lines_key:  # such as its payments, which must not go unseen
                flat |= fields(dict(zip("12345", item, strict=False)), f"{prefix}{key} ")
        return flat

    lines = [line for line in record[lines_key] if isinstance(line, dict)] if lines_key else []
    return [fields(record, "") | fields(line, "line ") for line in lines or [{}]]
