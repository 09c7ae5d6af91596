"""Read invoices from files and folders."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CannotRun, Unreadable
from ..identity import new_entry
from ..invoice import Finding, Invoice
from .columns import INVOICE_NAMES, Headers
from .einvoice import read_einvoice
from .options import ReadOptions
from .table import NoHeader
from .tabular import read_table_invoices

MAX_FILE_BYTES = 100_000_000
_TABLES = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".ndjson"}
_SCANS = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".heic"}
_EINVOICES = {".xml", ".pdf"}


@dataclass
class Batch:
    invoices: dict[str, Invoice] = field(default_factory=dict)
    """In the order read, by an id that is made from their content."""
    notices: list[str] = field(default_factory=list)
    """What was passed over, and why."""
    columns: list[str] = field(default_factory=list)
    """For each layout of table, which column was taken for what."""


def read_invoices(paths: Iterable[Path], options: ReadOptions | None = None) -> Batch:
    options = options or ReadOptions()
    batch = Batch()
    if unknown := options.columns.keys() - INVOICE_NAMES.keys():
        raise CannotRun(f"--column: {min(unknown)!r} is not one of {', '.join(INVOICE_NAMES)}.")
    found = {path.resolve(): (path, label, named) for path, label, named in _files(paths, batch)}
    headers = Headers(INVOICE_NAMES, options.columns)
    labels = Counter(label for _, label, _ in found.values())
    for path, label, named in found.values():
        label = (label if labels[label] == 1 else str(path)).encode(errors="replace").decode()
        try:
            invoices = _read(path, label, headers, options, batch.notices)
        except NoHeader as error:
            advice = "Name the supplier, number and total with --column FIELD=HEADER"
            if named:
                raise CannotRun(f"{label}: {error}. {advice}.") from None
            invoices = [_unreadable(path, label, f"{error}. {advice}")]
        except (Unreadable, OSError) as error:
            invoices = [_unreadable(path, label, str(error))]
        for invoice in invoices:
            batch.invoices[new_entry(invoice, batch.invoices)] = invoice
    batch.columns = [f"{', '.join(files[:3])}: {text}" for text, files in headers.layouts.items()]
    for name in options.columns.keys() - headers.used:
        raise CannotRun(f"--column {name}: the tables have no column {options.columns[name]!r}.")
    if not batch.invoices:
        raise CannotRun(" ".join(["No invoices were found.", *batch.notices[:3]]))
    return batch


def _files(paths: Iterable[Path], batch: Batch) -> Iterator[tuple[Path, str, bool]]:
    """Each file, its label, and whether the user named it."""
    for path in map(Path, paths):
        if not path.exists():
            raise CannotRun(f"{path}: there is no such file or folder.")
        if not path.is_dir():
            yield path, path.name, True
            continue
        for file in sorted(filter(Path.is_file, path.rglob("*"))):
            name = file.relative_to(path)
            if any(part.startswith((".", "~$", "__MACOSX")) for part in name.parts):
                continue
            if file.suffix.lower() in _TABLES | _SCANS | _EINVOICES:
                yield file, name.as_posix(), False
            else:
                batch.notices.append(f"{name}: not an invoice format, so it was not read")


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size <= MAX_FILE_BYTES:
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                return data
    raise Unreadable(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def _read(
    path: Path, label: str, headers: Headers, options: ReadOptions, notices: list[str]
) -> list[Invoice]:
    if path.suffix.lower() in _SCANS:
        raise Unreadable("it is a picture, and scans are not read")
    data = read_bytes(path)
    if not data.strip():
        raise Unreadable("it is empty")
    if path.suffix.lower() in _EINVOICES or re.match(rb"%PDF-|(\xef\xbb\xbf)?\s*<\?xml", data):
        return [read_einvoice(data, label)]
    return read_table_invoices(data, label, headers, options, notices)


def _unreadable(path: Path, label: str, cause: str) -> Invoice:
    message = f"The file cannot be read: {cause[:600].rstrip('.')}."
    digest = label
    with suppress(Unreadable, OSError):
        digest = hashlib.sha256(read_bytes(path)).hexdigest()
    problem = Finding(rule="unreadable", severity="review", message=message)
    return Invoice(source=label, problems=[problem], digest=digest)
