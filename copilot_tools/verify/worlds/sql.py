"""A SQL database as a world: every table, in one consistent read."""

import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from ..._extras import require
from ..values import Bag, plain
from .base import World


def is_engine(source: Any) -> bool:
    sqlalchemy = sys.modules.get("sqlalchemy")
    return sqlalchemy is not None and isinstance(source, sqlalchemy.Engine)


class SqlWorld(World):
    """A database as a world. Its snapshot is `{table: {primary key: row}}`.

    A composite key is a tuple, and a table with no key is a list without order.

    Args:
        target: A SQLite file or connection, a database URL, or a SQLAlchemy engine.
        exclude: Tables not to read at all, such as a checkpointer's in the same database.

    >>> import sqlite3
    >>> database = sqlite3.connect(":memory:")
    >>> _ = database.executescript("create table t(id primary key, n); insert into t values(1, 5)")
    >>> SqlWorld(database).snapshot()
    {'t': {1: {'id': 1, 'n': 5}}}
    """

    def __init__(self, target: Any, *, exclude: Iterable[str] = ()) -> None:
        super().__init__(target)
        self._exclude = frozenset(exclude)
        self._file: Path | None = None
        self._engine: Any = None
        if is_engine(target):
            self._engine = target
        elif isinstance(target, sqlite3.Connection):
            # Through its file where it has one: a connection belongs to one thread.
            name = target.execute("pragma database_list").fetchone()[2]
            self._file = Path(name) if name else None
        elif "://" not in str(target) or str(target).startswith("sqlite:///"):
            self._file = Path(os.fspath(target).removeprefix("sqlite:///")).absolute()
            if not self._file.is_file():
                raise FileNotFoundError(f"There is no database or folder at {self._file}.")
        else:
            self._engine = _engine(target)

    @property
    def _is_sqlite(self) -> bool:
        return self._engine is None or self._engine.dialect.name == "sqlite"

    @contextmanager
    def _sqlite(self) -> Iterator[sqlite3.Connection]:
        if self._file:
            # mode=rw, so that a database which has gone is an error and is not made anew.
            with closing(sqlite3.connect(f"{self._file.as_uri()}?mode=rw", uri=True)) as connection:
                yield connection
        elif self._engine is not None:
            with closing(self._engine.raw_connection()) as pooled:
                yield pooled.driver_connection
        else:
            yield self.target

    def snapshot(self) -> dict[str, Any]:
        """Read every table, in one transaction.

        >>> import sqlite3
        >>> SqlWorld(sqlite3.connect(":memory:")).snapshot()
        {}
        """
        if self._is_sqlite:
            with self._sqlite() as connection:
                return _read_sqlite(connection, self._exclude)
        with self._engine.connect() as connection:
            connection = connection.execution_options(isolation_level="REPEATABLE READ")
            with connection.begin():
                return _read_reflected(connection, self._exclude)

    @contextmanager
    def copy(self) -> Iterator[World]:
        """Make a scratch copy, whose `target` is a path, URL, engine or connection as this one is.

        >>> import sqlite3
        >>> world = SqlWorld(sqlite3.connect(":memory:"))
        >>> with world.copy() as scratch:
        ...     _ = scratch.target.execute("create table t(n)")
        >>> world.snapshot()
        {}
        """
        with self._copy_sqlite() if self._is_sqlite else _copy_postgres(self._engine) as url:
            if isinstance(self.target, sqlite3.Connection):
                file = url.removeprefix("sqlite:///")
                with closing(sqlite3.connect(file, check_same_thread=False)) as connection:
                    yield SqlWorld(connection, exclude=self._exclude)
            elif is_engine(self.target):
                yield SqlWorld(_engine(url), exclude=self._exclude)
            else:
                is_url = "://" in str(self.target)
                target = url if is_url else Path(url.removeprefix("sqlite:///"))
                yield SqlWorld(target, exclude=self._exclude)

    @contextmanager
    def _copy_sqlite(self) -> Iterator[str]:
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "copy.db")
            with self._sqlite() as source, closing(sqlite3.connect(file)) as copy:
                if source.in_transaction:  # a backup would wait for ever
                    raise ValueError("Commit the connection's transaction before it is copied.")
                source.backup(copy)
            yield f"sqlite:///{file}"


def _engine(url: Any) -> Any:
    is_postgres = str(url).startswith("postgres")
    sqlalchemy = require("sqlalchemy", "postgres" if is_postgres else "sql")
    url = sqlalchemy.make_url(url)
    if url.drivername in ("postgres", "postgresql"):
        require("psycopg", "postgres")
        url = url.set(drivername="postgresql+psycopg")
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)


def _table(rows: list[dict[str, Any]], key: Sequence[str]) -> Any:
    if not key:
        return Bag(rows)
    table = dict(zip(map(itemgetter(*key), rows), rows, strict=True))
    # SQLite lets a primary key be NULL more than once.
    return table if len(table) == len(rows) else Bag(rows)


def _read_sqlite(connection: sqlite3.Connection, exclude: frozenset[str]) -> dict[str, Any]:
    """Values come as stored. Converting by declared type would round some and fail on others."""
    cursor = connection.cursor()
    cursor.row_factory = None
    cursor.execute("savepoint snapshot")
    try:
        names = cursor.execute("select name from sqlite_master where type = 'table' order by 1")
        tables = {}
        for (name,) in names.fetchall():
            if name in exclude or name.startswith("sqlite_"):
                continue
            key = "select name from pragma_table_info(?) where pk order by pk"
            key_columns = [column for (column,) in cursor.execute(key, (name,))]
            cursor.execute('select * from "{}"'.format(name.replace('"', '""')))
            columns = [column[0] for column in cursor.description]
            rows = [dict(zip(columns, row, strict=True)) for row in cursor]
            tables[name] = _table(rows, key_columns)
        return tables
    finally:
        cursor.execute("release snapshot")


def _read_reflected(connection: Any, exclude: frozenset[str]) -> dict[str, Any]:
    sqlalchemy = require("sqlalchemy", "sql")
    inspector = sqlalchemy.inspect(connection)
    schemas = [None]
    if connection.dialect.name == "postgresql":
        others = set(inspector.get_schema_names()) - {inspector.default_schema_name}
        schemas += sorted(others - {"information_schema"})
    tables = {}
    for schema in schemas:
        for (_, name), key in sorted(inspector.get_multi_pk_constraint(schema).items()):
            label = f"{schema}.{name}" if schema else name
            if label not in exclude:
                table = sqlalchemy.table(name, schema=schema)
                result = connection.execute(sqlalchemy.select("*").select_from(table))
                rows = [{c: _cell(v) for c, v in row.items()} for row in result.mappings()]
                tables[label] = _table(rows, key["constrained_columns"])
    return tables


def _cell(value: Any) -> Any:
    """Ranges, addresses and other values of the driver's own are compared as text."""
    is_drivers = type(value).__module__.startswith(("psycopg", "ipaddress"))
    return str(value) if is_drivers else plain(value)


@contextmanager
def _copy_postgres(engine: Any) -> Iterator[str]:
    if engine.dialect.name != "postgresql":
        raise TypeError(f"Only SQLite and PostgreSQL can be copied, not {engine.dialect.name}.")
    name = f"copilot_tools_copy_{uuid4().hex}"
    copy_url = engine.url.set(database=name)
    others = (
        "select count(*) from pg_stat_activity"
        " where datname = current_database() and pid <> pg_backend_pid()"
    )

    def execute(statement: str) -> Any:
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None

    # A template is the faster way, but PostgreSQL allows it only with nobody else connected.
    busy = execute(others)
    source = engine.dialect.identifier_preparer.quote(execute("select current_database()"))
    execute(f"create database {name} template {'template0' if busy else source}")
    try:
        if busy:
            _pipe(["psql", "-qXv", "ON_ERROR_STOP=1"], copy_url, _pipe(["pg_dump"], engine.url))
        yield copy_url.render_as_string(hide_password=False).replace("+psycopg://", "://", 1)
    finally:
        execute(f"drop database {name} with (force)")


def _pipe(command: list[str], url: Any, feed: bytes = b"") -> bytes:
    if not shutil.which(command[0]):
        raise RuntimeError(f"Copying a database that is in use needs {command[0]} on the PATH.")
    # The password goes in the environment, where other users cannot list it.
    bare = url.create("postgresql", url.username, None, url.host, url.port, url.database, url.query)
    env = os.environ | ({"PGPASSWORD": url.password} if url.password else {})
    done = subprocess.run([*command, "-d", str(bare)], input=feed, env=env, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
