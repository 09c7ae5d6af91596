"""The ledger's tables, and how an invoice becomes a row and comes back."""

import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sql

from .invoice import Invoice, money

LEDGER_VERSION = 3
EARLIER_RELEASE = "before version 3"
"""The batch that counts as having been handed all that an earlier release approved."""

metadata = sql.MetaData()
state = sql.Table(
    "ledger_state",
    metadata,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("value", sql.Text),
)
# Amounts are text, because SQLite would keep them as floats.
_FACTS = ("source", "supplier", "number", "date", "currency", "net", "total", "vat_id", "iban")
decisions = sql.Table(
    "decisions",
    metadata,
    sql.Column("entry", sql.Text, primary_key=True),
    sql.Column("idempotency_key", sql.Text, nullable=False, unique=True),
    *(sql.Column(name, sql.Text) for name in (*_FACTS, "purchase_order", "kind")),
    sql.Column("decision", sql.Text, nullable=False),
    sql.Column("findings", sql.JSON, nullable=False),
    sql.Column("decided_by", sql.Text, nullable=False),
    # These are null in the rows of version 1.
    sql.Column("run", sql.Integer),
    sql.Column("details", sql.Text),
    # The entry of the version whose place this one takes.
    sql.Column("replaces", sql.Text, index=True),
)
reviews = sql.Table(
    "reviews",
    metadata,
    sql.Column("entry", sql.ForeignKey(decisions.c.entry), primary_key=True),
    *(
        sql.Column(name, sql.Text, nullable=False)
        for name in ("decision", "reviewer", "reason", "at")
    ),
)
# What a person's approval pays, where that is not the invoice's amount due.
review_amounts = sql.Table(
    "review_amounts",
    metadata,
    sql.Column("entry", sql.ForeignKey(reviews.c.entry), primary_key=True),
    sql.Column("amount", sql.Text, nullable=False),
)
# The payments that the books have listed, by the hash of a key for each bill that they may name.
payments = sql.Table(
    "payments",
    metadata,
    sql.Column("key", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("id", sql.Text, primary_key=True),
    sql.Column("details", sql.Text, nullable=False),
)
# Which batch was told to pay an invoice. Its key is what keeps a second one from being told.
handovers = sql.Table(
    "handovers",
    metadata,
    sql.Column("entry", sql.Text, primary_key=True),
    sql.Column("batch", sql.Text, nullable=False),
)
# An index of `decisions`, by the hashes of the keys that each row leaves.
lookup = sql.Table(
    "lookup",
    metadata,
    sql.Column("key", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("entry", sql.Text, primary_key=True),
    sqlite_with_rowid=False,
)

DETAILS = {
    *("due_date", "tax", "amount_due", "prepaid", "description", "coding", "lines", "reference"),
    *("document_type", "status", "payment_means", "refers_to", "other_columns"),
}
"""What a reviewer needs to see of an invoice, beyond the columns. It is kept as JSON text."""


def facts(invoice: Invoice) -> dict[str, Any]:
    """The columns that come straight from the invoice."""
    values = {name: getattr(invoice, name) for name in _FACTS}
    return values | {
        "date": invoice.date and invoice.date.isoformat(),
        "net": money(invoice.net),
        "total": money(invoice.total),
        "purchase_order": invoice.order,
        "kind": "credit_note" if invoice.is_credit else "invoice",
        "details": invoice.model_dump_json(include={*DETAILS, "origin"}, exclude_defaults=True),
        "replaces": invoice.replaces,
    }


def invoice_of(row: Mapping[str, Any]) -> Invoice:
    """A recorded invoice, as far as later invoices are compared with it."""
    values = {name: row[name] for name in _FACTS} | json.loads(row["details"] or "{}")
    is_credit = row["kind"] == "credit_note"
    return Invoice(**values, order=row["purchase_order"], is_credit=is_credit, unread=[])


def create_or_upgrade(connection: sql.Connection, version: int) -> None:
    """Bring the tables from `version` to today's. Each step can be run again after a crash."""
    metadata.create_all(connection)
    present = {column["name"] for column in sql.inspect(connection).get_columns(decisions.name)}
    for name, kind in (("run", "integer"), ("details", "text"), ("replaces", "text")):
        if name not in present:
            connection.exec_driver_sql(f"alter table decisions add column {name} {kind}")
    for index in decisions.indexes:
        index.create(connection, checkfirst=True)
    if version in (1, 2):
        _hand_over_earlier_approvals(connection)


def _hand_over_earlier_approvals(connection: sql.Connection) -> None:
    """They may have been paid."""
    approved = (
        sql.select(decisions.c.entry, sql.literal(EARLIER_RELEASE))
        .outerjoin(reviews)
        .where(sql.func.coalesce(reviews.c.decision, decisions.c.decision) == "approved")
        .where(decisions.c.entry.not_in(sql.select(handovers.c.entry)))
    )
    connection.execute(sql.insert(handovers).from_select(["entry", "batch"], approved))
