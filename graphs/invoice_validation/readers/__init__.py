"""Read invoices from files and folders. A file that cannot be read is held, and not passed over."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import CannotRun, Unreadable
from ..identity import Entries, content_id
from ..invoice import Invoice, review
from .columns import INVOICE_NAMES, Headers
from .einvoice import read_einvoice
from .files import CONTAINERS, File, Unpacker, files_at
from .options import ReadOptions
from .table import NoHeader
from .tabular import read_table_documents

_TABLES = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".ndjson"}
_SCANS = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".heic"}
_EINVOICES = {".xml", ".pdf"}
_NAME_THE_COLUMNS = "Name the supplier, number and total with --column FIELD=HEADER"


@dataclass
class Batch:
    invoices: dict[str, Invoice] = field(default_factory=dict)
    """In the order read, under any keys."""
    notices: list[str] = field(default_factory=list)
    """What was passed over, and why."""
    columns: list[str] = field(default_factory=list)
    """For each layout of table, which column was taken for what."""
    payments: list[Invoice] = field(default_factory=list)
    """The payments to suppliers that the tables list beside their bills."""


def read_invoices(paths: Iterable[Path], options: ReadOptions | None = None) -> Batch:
    options = options or ReadOptions()
    if unknown := options.columns.keys() - INVOICE_NAMES.keys():
        raise CannotRun(f"--column: {min(unknown)!r} is not one of {', '.join(INVOICE_NAMES)}.")
    reader = _Reader(options)
    batch = reader.batch
    for file in files_at(paths, options.skip, batch.notices):
        reader.add(file, Unpacker(batch.notices), depth=0)
    headers = reader.headers
    batch.columns = [f"{', '.join(files[:3])}: {text}" for text, files in headers.layouts.items()]
    for name in options.columns.keys() - headers.used:
        raise CannotRun(f"--column {name}: the tables have no column {options.columns[name]!r}.")
    if not batch.invoices and not batch.payments:
        raise CannotRun(" ".join(["No invoices were found.", *batch.notices[:3]]))
    return batch


class _Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.batch = Batch()
        self.headers = Headers(INVOICE_NAMES, options.columns, options.ignore)
        self._options = options
        self._entries = Entries()

    def add(self, file: File, unpacker: Unpacker, depth: int) -> None:
        data = None
        try:
            data = file.read()
            if file.suffix in CONTAINERS:
                for member in unpacker.members(file, data, depth):
                    self.add(member, unpacker, depth + 1)
                return
            invoices = self._invoices_in(file, data)
        except NoHeader as error:
            if file.is_named:
                raise CannotRun(f"{file.label}: {error}. {_NAME_THE_COLUMNS}.") from None
            invoices = [_unreadable(file, data, f"{error}. {_NAME_THE_COLUMNS}")]
        except (Unreadable, OSError) as error:
            invoices = [_unreadable(file, data, str(error))]
        for invoice in invoices:
            self.batch.invoices[self._entries.new(content_id(invoice))] = invoice

    def _invoices_in(self, file: File, data: bytes) -> list[Invoice]:
        if file.suffix in _SCANS:
            raise Unreadable("it is a picture, and scans are not read")
        if not data.strip():
            raise Unreadable("it is empty")
        if file.suffix in _EINVOICES or re.match(rb"%PDF-|(\xef\xbb\xbf)?\s*<\?xml", data):
            return [read_einvoice(data, file.label)]
        if file.suffix not in _TABLES and not file.is_named:
            raise Unreadable("it is no table, e-invoice, mail (.eml) or ZIP file")
        notices = self.batch.notices
        found = read_table_documents(data, file.label, self.headers, self._options, notices)
        self.batch.payments += found.payments
        return found.invoices


def _unreadable(file: File, data: bytes | None, cause: str) -> Invoice:
    problem = review("unreadable", f"The file cannot be read: {cause[:600].rstrip('.')}.")
    digest = file.label if data is None else hashlib.sha256(data).hexdigest()
    return Invoice(source=file.label, problems=[problem], digest=digest)
