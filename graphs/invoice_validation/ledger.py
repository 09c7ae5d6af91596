"""The SQL ledger: one decision for each invoice, and what people decided on review."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from copilot_tools import Report, verify_state
from copilot_tools.journal import Journal
from copilot_tools.verify import Allow, OneOf

from . import schema
from .errors import CannotRun, LedgerUnavailable
from .invoice import Decision, Finding, Invoice, accounts_in, at_least, decide
from .lookup import EVERY_ROW, account_of, hashed, keys_of_row
from .schema import LEDGER_VERSION, decisions, facts, handovers, invoice_of, lookup, reviews

# In PostgreSQL the checkpoints share the ledger's database, and are no part of what is verified.
_CHECKPOINTS = ("checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations")
_LOCK_WAIT_SECONDS = 5
# Both databases limit the number of values in one statement.
_VALUES_AT_ONCE = 10_000

Decided: TypeAlias = tuple[str, Invoice, Decision, list[Finding]]
Rows: TypeAlias = dict[str, dict[str, Any]]

_later = decisions.alias("later")
_DECISION = sql.func.coalesce(reviews.c.decision, decisions.c.decision)
_IS_CURRENT = _later.c.entry.is_(None)
_ROWS = (
    sql.select(
        *(column for column in decisions.c if column.name != "decision"),
        _DECISION.label("decision"),
        reviews.c.reviewer,
        reviews.c.reason,
        reviews.c.at,
        _later.c.entry.label("replaced_by"),
        handovers.c.entry.is_not(None).label("is_handed_over"),
    )
    .select_from(decisions)
    .outerjoin(reviews)
    .outerjoin(_later, _later.c.replaces == decisions.c.entry)
    .outerjoin(handovers, handovers.c.entry == decisions.c.entry)
)
_ENTRIES = _ROWS.with_only_columns(decisions.c.entry)


def _in_parts(values: Iterable[Any]) -> Iterator[list[Any]]:
    every = sorted(values)
    return (every[n : n + _VALUES_AT_ONCE] for n in range(0, len(every), _VALUES_AT_ONCE))


def _having(hashes: Iterable[int]) -> sql.ColumnElement[bool]:
    return decisions.c.entry.in_(sql.select(lookup.c.entry).where(lookup.c.key.in_(hashes)))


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
        unwatched = [lookup.name] if self.is_sqlite else [lookup.name, *_CHECKPOINTS]
        self.journal = Journal(self.engine, exclude=unwatched)
        self._insert: Any = sqlite.insert if self.is_sqlite else postgresql.insert
        self._is_current = False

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
            version = self._version(connection)
            if version > LEDGER_VERSION:
                raise CannotRun(
                    f"The ledger {self.name} has version {version}, and this release reads up to "
                    f"{LEDGER_VERSION}. Upgrade langgraph-copilot-tools."
                )
            if self.is_sqlite:
                connection.exec_driver_sql("pragma journal_mode = wal")
            schema.create_or_upgrade(connection, version)
            connection.execute(sql.update(decisions).where(sql.false()).values(run=None))
            self._set(connection, "version", str(LEDGER_VERSION))
            self._set(connection, "run", self._get(connection, "run") or "1")
            self._index_other_rows(connection)
        self.journal.install()
        self._is_current = True

    def _version(self, connection: sql.Connection) -> int:
        has_state = sql.inspect(connection).has_table(schema.state.name)
        return int(self._get(connection, "version") or 0) if has_state else 0

    def _upgrade(self) -> None:
        """A reader needs no right to write, unless the ledger is from an earlier release."""
        if not self._is_current:
            with self._transaction() as connection:
                self._is_current = self._version(connection) == LEDGER_VERSION
        if not self._is_current:
            self.prepare()

    def _index_other_rows(self, connection: sql.Connection) -> None:
        """Index the rows that an earlier release, or another program, has written."""
        indexed = sql.select(lookup.c.entry).where(lookup.c.key == hashed(EVERY_ROW))
        missing = sql.select(decisions.c.entry).except_(indexed)
        found = connection.execute(sql.select(decisions).where(decisions.c.entry.in_(missing)))
        rows = [dict(row) for row in found.mappings()]
        self._index(connection, [(row, invoice_of(row)) for row in rows])

    def _index(self, connection: sql.Connection, rows: Iterable[tuple[Any, Invoice]]) -> None:
        keys = [
            {"key": hashed(found), "entry": row["entry"]}
            for row, invoice in rows
            for found in set(keys_of_row(row, invoice))
        ]
        if keys:
            connection.execute(self._insert(lookup).on_conflict_do_nothing(), keys)

    def _get(self, connection: sql.Connection, name: str) -> str | None:
        query = sql.select(schema.state.c.value).where(schema.state.c.name == name)
        value: str | None = connection.scalar(query)
        return value

    def _set(self, connection: sql.Connection, name: str, value: str | None) -> None:
        statement = self._insert(schema.state).values(name=name, value=value)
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

    def count_run(self) -> None:
        """What is recorded from now on belongs to the next run."""
        with self._transaction() as connection:
            self._set(connection, "run", str(int(self._get(connection, "run") or 1) + 1))

    @property
    def last_writer(self) -> str | None:
        """It changes whenever anything begins to write, and starts with that writer's name."""
        with self._transaction() as connection:
            return self._get(connection, "last_writer")

    def begin_writing(self, name: str) -> None:
        """Tell any batch that has been loaded, and not worked, that it must be loaded again."""
        self._upgrade()
        with self._transaction() as connection:
            self._set(connection, "last_writer", f"{name} {uuid4().hex}")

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

    def record_all(self, decided: Iterable[Decided], by: str) -> bool:
        """Record several decisions in one transaction."""
        invoices = {}
        rows: list[dict[str, Any]] = []
        for entry, invoice, decision, findings in decided:
            invoices[entry] = invoice
            row = facts(invoice) | {"entry": entry, "idempotency_key": entry}
            row |= {"decision": decision, "decided_by": by}
            rows.append(row | {"findings": [finding.model_dump() for finding in findings]})
        run = sql.select(sql.cast(schema.state.c.value, sql.Integer))
        run = run.where(schema.state.c.name == "run")
        insert = self._insert(decisions).values(run=run.scalar_subquery()).on_conflict_do_nothing()
        with self._transaction() as connection:
            result = connection.execute(insert.returning(decisions.c.entry, decisions.c.run), rows)
            runs = dict(result.all())
            written = [row | {"run": runs[row["entry"]]} for row in rows if row["entry"] in runs]
            self._index(connection, [(row, invoices[row["entry"]]) for row in written])
        return len(written) == len(rows)

    def record_reviews(self, answers: Sequence[Mapping[str, str]]) -> None:
        """Record people's answers. The journal refuses the commit if it changes anything else."""
        at = datetime.now(UTC).isoformat(timespec="seconds")
        rules = [Allow(("reviews", row["entry"]), ops="insert", to=row) for row in answers]
        with self.journal.scope(f"review {at}", rules=rules), self._transaction() as connection:
            for row in answers:
                insert = self._insert(reviews).on_conflict_do_nothing()
                connection.execute(insert, {**row, "at": at})

    def not_handed_over(self) -> set[str]:
        """The approved invoices that nobody has been told to pay."""
        others = sql.select(decisions.c.entry).except_(sql.select(handovers.c.entry))
        query = _ENTRIES.where(decisions.c.entry.in_(others), _DECISION == "approved", _IS_CURRENT)
        with self._transaction() as connection:
            return set(connection.scalars(query))

    def hand_over(self, entries: Collection[str], batch: str) -> set[str]:
        """Give a batch those of the entries that it is to pay. Asked again, it gives the same."""
        claims = [
            {"entry": entry, "batch": batch}
            for entry, row in self.rows_of(entries).items()
            if row["decision"] == "approved" and not row["replaced_by"]
        ]
        with self._transaction() as connection:
            if claims:
                connection.execute(self._insert(handovers).on_conflict_do_nothing(), claims)
            query = sql.select(handovers.c.entry).where(handovers.c.batch == batch)
            return set(connection.scalars(query))

    def take_back(self, batch: str) -> None:
        """Undo `hand_over`, for a batch whose output has reached nobody."""
        with self._transaction() as connection:
            connection.execute(sql.delete(handovers).where(handovers.c.batch == batch))

    def _select(self, queries: Iterable[Any]) -> Rows:
        self._upgrade()
        rows = {}
        with self._transaction() as connection:
            for query in queries:
                for found in connection.execute(query).mappings():
                    row = dict(found)
                    review = {name: row.pop(name) for name in ("reviewer", "reason", "at")}
                    rows[row["entry"]] = row | {"review": review if review["at"] else None}
        return rows

    def rows(self, *, supplier: str | None = None, decision: Decision | None = None) -> Rows:
        """The current version of each invoice, by its entry, oldest first.

        Where a person has reviewed one, `decision` is theirs and `review` says why.
        """
        query = _ROWS.where(_IS_CURRENT).order_by(decisions.c.date.nulls_first(), decisions.c.entry)
        if supplier is not None:
            query = query.where(decisions.c.supplier == supplier)
        if decision is not None:
            query = query.where(_DECISION.in_([decision]))
        return self._select([query])

    def rows_of(self, entries: Iterable[str]) -> Rows:
        """The rows with these entries, also those that have been replaced."""
        return self._select(_ROWS.where(decisions.c.entry.in_(part)) for part in _in_parts(entries))

    def related(self, keys: Iterable[str]) -> Rows:
        """The rows that have left any of these keys, also those that have been replaced."""
        hashes = {hashed(key) for key in set(keys)}
        return self._select(_ROWS.where(_having(part)) for part in _in_parts(hashes))

    def count(self, key: str | None = None) -> int:
        """How many rows there are, or how many current ones have left a key."""
        query = sql.select(sql.func.count()).select_from(decisions)
        if key is not None:
            query = _ROWS.with_only_columns(sql.func.count())
            query = query.where(_having([hashed(key)]), _IS_CURRENT)
        with self._transaction() as connection:
            return int(connection.scalar(query) or 0)

    def last_accounts(self, suppliers: Iterable[str]) -> dict[str, list[str]]:
        """For each supplier's key, the accounts of the last approved bill that named any."""
        latest = (
            _ROWS.with_only_columns(decisions.c.iban)
            .where(_DECISION == "approved", _IS_CURRENT)
            .order_by(decisions.c.date.desc().nulls_last(), decisions.c.entry.desc())
            .limit(1)
        )
        with self._transaction() as connection:
            return {
                supplier: accounts_in(text)
                for supplier in suppliers
                if (
                    text := connection.scalar(latest.where(_having([hashed(account_of(supplier))])))
                )
            }

    def confirm(self, entries: Mapping[str, Any], known: Mapping[str, str], others: int) -> Report:
        """Each entry must have its `total`, and a decision that fits its findings.

        Args:
            known: By source, the decisions that must have been made.
            others: How many other rows there must still be, since a new one was not compared.
        """
        rows = self.rows_of(entries)
        wanted = {}
        for entry, seen in entries.items():
            found = rows[entry]["findings"] if entry in rows and not rows[entry]["review"] else []
            allowed = OneOf(*at_least(decide(Finding(**finding) for finding in found)))
            wanted[entry] = {"total": seen["total"], "decision": known.get(seen["source"], allowed)}
        compared = {
            e: {name: row[name] for name in ("total", "decision")} for e, row in rows.items()
        }
        state = {"decisions": compared, "other rows": self.count() - len(rows)}
        changes = {"decisions": wanted, "other rows": others}
        return verify_state(start=state, final=state, changes=changes)


@cache
def _in_this_process(url: str) -> Ledger:
    return Ledger(url)
