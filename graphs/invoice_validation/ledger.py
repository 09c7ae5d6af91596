"""The SQL ledger: one decision for each invoice, and what people decided on review."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from copilot_tools import Report, verify_state
from copilot_tools.journal import Journal
from copilot_tools.verify import Allow, OneOf

from .errors import CannotRun, LedgerUnavailable
from .invoice import Decision, Finding, Invoice, at_least, decide, money

LEDGER_VERSION = 2
# In PostgreSQL the checkpoints share the ledger's database, and are no part of what is verified.
_CHECKPOINTS = ("checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations")
_LOCK_WAIT_SECONDS = 5

_schema = sql.MetaData()
_state = sql.Table(
    "ledger_state",
    _schema,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("value", sql.Text),
)
# Amounts are text, because SQLite would keep them as floats.
_FACTS = ("source", "supplier", "number", "date", "currency", "net", "total", "vat_id", "iban")
_decisions = sql.Table(
    "decisions",
    _schema,
    sql.Column("entry", sql.Text, primary_key=True),
    sql.Column("idempotency_key", sql.Text, nullable=False, unique=True),
    *(sql.Column(name, sql.Text) for name in (*_FACTS, "purchase_order", "kind")),
    sql.Column("decision", sql.Text, nullable=False),
    sql.Column("findings", sql.JSON, nullable=False),
    sql.Column("decided_by", sql.Text, nullable=False),
    # These two came with version 2, and are null in older rows.
    sql.Column("run", sql.Integer),
    sql.Column("details", sql.Text),
)
_reviews = sql.Table(
    "reviews",
    _schema,
    sql.Column("entry", sql.ForeignKey(_decisions.c.entry), primary_key=True),
    *(
        sql.Column(name, sql.Text, nullable=False)
        for name in ("decision", "reviewer", "reason", "at")
    ),
)
_Decided = tuple[str, Invoice, Decision, list[Finding]]
DETAILS = {"due_date", "tax", "amount_due", "description", "coding", "lines", "reference"}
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
        "details": invoice.model_dump_json(include=DETAILS, exclude_defaults=True),
    }


def invoice_of(row: Mapping[str, Any]) -> Invoice:
    """A recorded invoice, as far as later invoices are compared with it."""
    values = {name: row[name] for name in _FACTS} | json.loads(row["details"] or "{}")
    return Invoice(**values, order=row["purchase_order"], is_credit=row["kind"] == "credit_note")


def ledger_url(location: str | Path) -> sql.URL:
    """A URL that means the same database in any process, whatever its working directory."""
    try:
        is_url = "://" in str(location)
        url = (
            sql.make_url(str(location))
            if is_url
            else sql.URL.create("sqlite", database=str(location))
        )
    except (sql.exc.ArgumentError, ValueError):
        raise CannotRun("--db is neither a file nor a valid database URL.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise CannotRun("--db must be a SQLite file or a postgresql:// URL.")
    return url.set(database=str(Path(url.database or "").resolve()))


def limit_lock_waits(connection: Any, *_: Any) -> None:
    """PostgreSQL would wait for ever for a lock. This makes it give up, as SQLite does."""
    connection.execute(f"set lock_timeout = '{_LOCK_WAIT_SECONDS}s'")
    connection.commit()


class Ledger:
    def __init__(self, location: str | Path) -> None:
        self.url = ledger_url(location)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.name = (
            self.url.database
            if self.is_sqlite
            else str(self.url.set(drivername="postgresql", query={}))
        ) or ""
        wait = {"timeout": _LOCK_WAIT_SECONDS} if self.is_sqlite else {"connect_timeout": 10}
        self.engine = sql.create_engine(self.url, connect_args=wait)
        if not self.is_sqlite:
            sql.event.listen(self.engine, "connect", limit_lock_waits)
        self.journal = Journal(self.engine, exclude=() if self.is_sqlite else _CHECKPOINTS)
        self._insert: Any = sqlite.insert if self.is_sqlite else postgresql.insert
        runs = sql.select(sql.cast(_state.c.value, sql.Integer)).where(_state.c.name == "run")
        insert = self._insert(_decisions).values(run=runs.scalar_subquery())
        self._insert_once = insert.on_conflict_do_nothing().returning(_decisions.c.entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_this_process, (self.url.render_as_string(hide_password=False),)

    def close(self) -> None:
        """Let go of the database. The next use opens it again."""
        self.engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except sql.exc.DBAPIError as error:
            if isinstance(error, sql.exc.IntegrityError | sql.exc.DataError):
                raise
            raise self.unavailable(error) from error

    def unavailable(self, error: Exception) -> LedgerUnavailable:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        return LedgerUnavailable(
            f"The ledger {self.name} cannot be used: {cause}. Nothing recorded is lost; "
            "put that right and run the same command again."
        )

    def prepare(self) -> None:
        """Create or upgrade the tables, install the journal, and prove that we can write."""
        with self._transaction() as connection:
            has_state = sql.inspect(connection).has_table(_state.name)
            version = int(self._get(connection, "version") or 0) if has_state else 0
            if version > LEDGER_VERSION:
                raise CannotRun(
                    f"The ledger {self.name} has version {version}, and this release reads up to "
                    f"{LEDGER_VERSION}. Upgrade langgraph-copilot-tools."
                )
            if self.is_sqlite:
                connection.exec_driver_sql("pragma journal_mode = wal")
            _schema.create_all(connection)
            present = {c["name"] for c in sql.inspect(connection).get_columns(_decisions.name)}
            for name, kind in (("run", "integer"), ("details", "text")):
                if name not in present:
                    connection.exec_driver_sql(f"alter table decisions add column {name} {kind}")
            connection.execute(sql.update(_decisions).where(sql.false()).values(run=None))
            self._set(connection, "version", str(LEDGER_VERSION))
            self._set(connection, "run", self._get(connection, "run") or "1")
        self.journal.install()

    def _get(self, connection: sql.Connection, name: str) -> str | None:
        query = sql.select(_state.c.value).where(_state.c.name == name)
        value: str | None = connection.scalar(query)
        return value

    def _set(self, connection: sql.Connection, name: str, value: str | None) -> None:
        statement = self._insert(_state).values(name=name, value=value)
        connection.execute(
            statement.on_conflict_do_update(index_elements=["name"], set_={"value": value})
        )

    @property
    def open_run(self) -> str | None:
        """The thread of a run that has begun and not ended."""
        with self._transaction() as connection:
            return self._get(connection, "open_run")

    @open_run.setter
    def open_run(self, thread: str | None) -> None:
        with self._transaction() as connection:
            self._set(connection, "open_run", thread)

    def end_run(self, *, counts: bool) -> int:
        """Give the number of the run that ends. Unless it `counts`, the next has the same."""
        with self._transaction() as connection:
            run = int(self._get(connection, "run") or 1)
            self._set(connection, "run", str(run + counts))
            self._set(connection, "open_run", None)
        return run

    def record(
        self,
        entry: str,
        invoice: Invoice,
        decision: Decision,
        findings: list[Finding],
        *,
        decided_by: str,
    ) -> bool:
        """Whether it wrote. The first decision on an entry stands."""
        return self.record_all([(entry, invoice, decision, findings)], decided_by)

    def record_all(self, decided: Iterable[_Decided], by: str) -> bool:
        """Record several decisions in one transaction."""
        rows = [
            facts(invoice)
            | {"entry": entry, "idempotency_key": entry, "decided_by": by, "decision": decision}
            | {"findings": [finding.model_dump() for finding in findings]}
            for entry, invoice, decision, findings in decided
        ]
        with self._transaction() as connection:
            return len(connection.execute(self._insert_once, rows).all()) == len(rows)

    def record_reviews(self, reviews: Sequence[Mapping[str, str]]) -> None:
        """Record people's answers. The journal refuses the commit if it changes anything else."""
        at = datetime.now(UTC).isoformat(timespec="seconds")
        rules = [Allow(("reviews", row["entry"]), ops="insert", to=row) for row in reviews]
        with self.journal.scope(f"review {at}", rules=rules), self._transaction() as connection:
            for row in reviews:
                insert = self._insert(_reviews).on_conflict_do_nothing()
                connection.execute(insert, {**row, "at": at})

    def rows(self, *, supplier: str | None = None) -> dict[str, dict[str, Any]]:
        """By entry. Where a person has reviewed one, `decision` is theirs and `review` says why."""
        with self._transaction() as connection:
            is_current = int(self._get(connection, "version") or 0) == LEDGER_VERSION
        if not is_current:
            self.prepare()
        query = sql.select(_decisions).order_by(_decisions.c.date.nulls_first(), _decisions.c.entry)
        if supplier is not None:
            query = query.where(_decisions.c.supplier == supplier)
        with self._transaction() as connection:
            rows = {r["entry"]: {**r, "review": None} for r in connection.execute(query).mappings()}
            for entry, decision, reviewer, reason, at in connection.execute(sql.select(_reviews)):
                if entry in rows:
                    review = {"reviewer": reviewer, "reason": reason, "at": at}
                    rows[entry] |= {"decision": decision, "review": review}
        return rows

    def confirm(self, entries: Mapping[str, Any], known: Mapping[str, str], others: int) -> Report:
        """Each entry must have its `total`, and a decision that is `known` or fits its findings.

        There must still be `others` other rows, since a new one was not checked for duplicates.
        """
        rows = self.rows()
        wanted = {}
        for entry, seen in entries.items():
            found = rows[entry]["findings"] if entry in rows and not rows[entry]["review"] else []
            allowed = OneOf(*at_least(decide(Finding(**finding) for finding in found)))
            wanted[entry] = {"total": seen["total"], "decision": known.get(entry, allowed)}
        state = {"decisions": rows, "other rows": len(rows.keys() - entries.keys())}
        changes = {"decisions": wanted, "other rows": others}
        return verify_state(start=state, final=state, changes=changes)


@cache
def _in_this_process(url: str) -> Ledger:
    return Ledger(url)
