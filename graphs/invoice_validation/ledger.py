"""The SQL ledger: one decision for each invoice, and what people decided on review."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any, TypeAlias

import sqlalchemy as sql

from copilot_tools import Report, verify_state
from copilot_tools.verify import Allow, OneOf

from . import schema
from .database import LedgerDatabase
from .identity import Entries
from .invoice import Decision, Finding, Invoice, accounts_in, at_least, decide, digest_of
from .keys import names_of, numbered_keys, numbers_of, size_of
from .lookup import account_of, hashed
from .schema import (
    decisions,
    facts,
    handovers,
    lookup,
    review_amounts,
    reviews,
)

# Both databases limit the number of values in one statement.
_VALUES_AT_ONCE = 10_000
_OF_A_PAYMENT = {"source", "supplier", "vat_id", "number", "reference", "date", "total"}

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
        review_amounts.c.amount,
        _later.c.entry.label("replaced_by"),
        handovers.c.entry.is_not(None).label("is_handed_over"),
    )
    .select_from(decisions)
    .outerjoin(reviews)
    .outerjoin(review_amounts, review_amounts.c.entry == decisions.c.entry)
    .outerjoin(_later, _later.c.replaces == decisions.c.entry)
    .outerjoin(handovers, handovers.c.entry == decisions.c.entry)
)
_ENTRIES = _ROWS.with_only_columns(decisions.c.entry)


def _in_parts(values: Iterable[Any]) -> Iterator[list[Any]]:
    every = sorted(values)
    return (every[n : n + _VALUES_AT_ONCE] for n in range(0, len(every), _VALUES_AT_ONCE))


def _having(hashes: Iterable[int]) -> sql.ColumnElement[bool]:
    return decisions.c.entry.in_(sql.select(lookup.c.entry).where(lookup.c.key.in_(hashes)))


class Ledger(LedgerDatabase):
    """It takes the path of a SQLite file, or a `postgresql://` URL."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_this_process, (self.url.render_as_string(hide_password=False),)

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
        with self._transaction() as connection:
            runs = dict(connection.execute(self._insert_decisions, rows).all())
            written = [row | {"run": runs[row["entry"]]} for row in rows if row["entry"] in runs]
            self._index(connection, [(row, invoices[row["entry"]]) for row in written])
        return len(written) == len(rows)

    @cached_property
    def _insert_decisions(self) -> Any:
        run = sql.select(sql.cast(schema.state.c.value, sql.Integer))
        run = run.where(schema.state.c.name == "run")
        insert = self._insert(decisions).values(run=run.scalar_subquery()).on_conflict_do_nothing()
        return insert.returning(decisions.c.entry, decisions.c.run)

    def record_review(self, answer: Mapping[str, str]) -> None:
        """Record a person's answer. The journal refuses the commit if it changes anything else."""
        at = datetime.now(UTC).isoformat(timespec="seconds")
        entry = answer["entry"]
        rows = {
            reviews: {name: answer[name] for name in ("decision", "reviewer", "reason")}
            | {"at": at}
        }
        if "amount" in answer:
            rows[review_amounts] = {"amount": answer["amount"]}
        rules = [Allow((table.name, entry), ops="insert", to=row) for table, row in rows.items()]
        with (
            self.journal.scope(f"review {entry} {at}", rules=rules),
            self._transaction() as connection,
        ):
            for table, row in rows.items():
                connection.execute(sql.insert(table), {"entry": entry, **row})

    def record_payments(self, payments: Iterable[Invoice]) -> None:
        """Keep each payment once, for the bills that are still to come."""
        entries = Entries()
        rows = []
        for payment in payments:
            details = payment.model_dump_json(include=_OF_A_PAYMENT, exclude_defaults=True)
            same = digest_of(
                names_of(payment)[0], numbers_of(payment), payment.date, size_of(payment)
            )
            row = {"id": entries.new(same), "details": details}
            keys = numbered_keys(numbers_of(payment), names_of(payment))
            rows += [{"key": hashed(key), **row} for key in keys]
        if rows:
            self.begin_writing("payments")
            with self._transaction() as connection:
                connection.execute(self._insert(schema.payments).on_conflict_do_nothing(), rows)

    def payments(self, keys: Iterable[str]) -> list[Invoice]:
        """The payments that name a bill with one of these keys."""
        table = schema.payments
        found: dict[str, str] = {}
        with self._transaction() as connection:
            has_any = connection.scalar(sql.select(table.c.id).limit(1))
            for part in _in_parts(set(map(hashed, keys))) if has_any else ():
                query = sql.select(table.c.id, table.c.details).where(table.c.key.in_(part))
                found |= dict(connection.execute(query).all())
        return [Invoice.model_validate_json(found[id_]) for id_ in sorted(found)]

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

    def take_back(self, batch: str, entries: Iterable[str]) -> None:
        """Undo `hand_over`, for invoices that nobody has been told to pay after all."""
        query = sql.delete(handovers).where(handovers.c.batch == batch)
        with self._transaction() as connection:
            for part in _in_parts(entries):
                connection.execute(query.where(handovers.c.entry.in_(part)))

    def _select(self, queries: Iterable[Any]) -> Rows:
        self._upgrade()
        rows = {}
        with self._transaction() as connection:
            for query in queries:
                for found in connection.execute(query).mappings():
                    row = dict(found)
                    review = {name: row.pop(name) for name in ("reviewer", "reason", "at")}
                    if amount := row.pop("amount"):
                        review["amount"] = amount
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

    def count(self) -> int:
        """How many rows there are, those that have been replaced included."""
        with self._transaction() as connection:
            return connection.scalar(sql.select(sql.func.count()).select_from(decisions)) or 0

    def count_related(self, key: str) -> int:
        """How many current rows have left a key."""
        query = _ROWS.with_only_columns(sql.func.count())
        with self._transaction() as connection:
            return connection.scalar(query.where(_having([hashed(key)]), _IS_CURRENT)) or 0

    def last_accounts(self, suppliers: Iterable[str]) -> dict[str, list[str]]:
        """For each supplier's key, the accounts of the last approved bill that named any."""
        by_hash = {hashed(account_of(supplier)): supplier for supplier in suppliers}
        newest_first = (decisions.c.date.desc().nulls_last(), decisions.c.entry.desc())
        rank = sql.func.row_number().over(partition_by=lookup.c.key, order_by=newest_first)
        bills = (
            sql.select(lookup.c.key, decisions.c.iban, rank.label("rank"))
            .join_from(lookup, decisions, decisions.c.entry == lookup.c.entry)
            .outerjoin(reviews)
            .where(
                _DECISION == "approved", ~sql.exists().where(_later.c.replaces == decisions.c.entry)
            )
        )
        accounts = {}
        with self._transaction() as connection:
            for part in _in_parts(by_hash):
                ranked = bills.where(lookup.c.key.in_(part)).subquery()
                for key, text, _ in connection.execute(
                    sql.select(ranked).where(ranked.c.rank == 1)
                ):
                    accounts[by_hash[key]] = accounts_in(text)
        return accounts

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
