"""The SQL ledger: one decision for each invoice, and what people decided on review."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from .errors import CannotRun, LedgerUnavailable
from .invoice import Decision, Finding, Invoice, money

LEDGER_VERSION = 1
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
_ONE = sql.select(_decisions).where(_decisions.c.entry == sql.bindparam("entry"))


def facts(invoice: Invoice) -> dict[str, Any]:
    """The columns that come straight from the invoice."""
    values = {name: getattr(invoice, name) for name in _FACTS}
    return values | {
        "date": invoice.date and invoice.date.isoformat(),
        "net": money(invoice.net),
        "total": money(invoice.total),
        "purchase_order": invoice.order,
        "kind": "credit_note" if invoice.is_credit else "invoice",
    }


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
        self._turn = threading.Lock()
        self._kept: sql.Connection | None = None
        self._insert: Any = sqlite.insert if self.is_sqlite else postgresql.insert
        self._insert_once = (
            self._insert(_decisions).on_conflict_do_nothing().returning(_decisions.c.entry)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_this_process, (self.url.render_as_string(hide_password=False),)

    def close(self) -> None:
        """Let go of the database. The next use opens it again."""
        with self._turn:
            if self._kept is not None:
                self._kept.close()
            self._kept = None
        self.engine.dispose()

    @contextmanager
    def _connection(self) -> Iterator[sql.Connection]:
        if not self.is_sqlite:
            with self.engine.connect() as connection:
                yield connection
            return
        # SQLite takes one writer and makes the others poll, so all threads share one connection.
        with self._turn:
            self._kept = self._kept or self.engine.connect()
            yield self._kept

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._connection() as connection, connection.begin():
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
        """Create the tables, check their version, and prove that we can write."""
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
            connection.execute(
                sql.update(_decisions).where(sql.false()).values(kind=_decisions.c.kind)
            )
            self._set(connection, "version", str(LEDGER_VERSION))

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

    def record(
        self,
        entry: str,
        invoice: Invoice,
        decision: Decision,
        findings: list[Finding],
        *,
        decided_by: str,
        idempotency_key: str,
    ) -> bool:
        """Whether it wrote. A second write under one key does nothing, so a task may run again."""
        row = facts(invoice) | {
            "entry": entry,
            "idempotency_key": idempotency_key,
            "decision": decision,
            "findings": [finding.model_dump() for finding in findings],
            "decided_by": decided_by,
        }
        with self._transaction() as connection:
            return connection.execute(self._insert_once, row).first() is not None

    def record_reviews(self, reviews: list[Mapping[str, str]]) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._transaction() as connection:
            for review in reviews:
                connection.execute(
                    self._insert(_reviews).on_conflict_do_nothing(), {**review, "at": now}
                )

    def row(self, entry: str) -> dict[str, Any] | None:
        with self._transaction() as connection:
            found = connection.execute(_ONE, {"entry": entry}).first()
        return found._asdict() if found else None

    def rows(self, *, supplier: str | None = None) -> dict[str, dict[str, Any]]:
        """By entry. Where a person has reviewed one, `decision` is theirs and `review` says why."""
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

    def invoices(self) -> dict[str, tuple[Invoice, Decision]]:
        return {
            entry: (
                Invoice(
                    **{name: row[name] for name in _FACTS},
                    order=row["purchase_order"],
                    is_credit=row["kind"] == "credit_note",
                ),
                row["decision"],
            )
            for entry, row in self.rows().items()
        }


@cache
def _in_this_process(url: str) -> Ledger:
    return Ledger(url)
