"""A SQL database as a world: every table, in one consistent read."""

import os
import sqlite3
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

from ..._errors import SetupError
from ..._extras import require
from ..spec import Spec
from .base import World
from .postgres import PostgresReader, ReflectingReader, copy_postgres
from .sqlite import SqliteReader, database_files
from .tables import Reader


def is_engine(source: Any) -> bool:
    sqlalchemy = sys.modules.get("sqlalchemy")
    return sqlalchemy is not None and isinstance(source, sqlalchemy.Engine)


class SqlWorld(World):
    """A database as a world. Its snapshot is `{table: {primary key: row}}`.

    A composite key is a tuple, and a table with no key is a list without order. A table
    that cannot be read in full raises `SetupError`, until you exclude it.

    - `<schema>` has columns, constraints, indexes, triggers, policies and views. On PostgreSQL it
      also has stored functions, extensions, owners and grants. It leaves out publications, custom
      types, the definitions of partitions, and a column's collation or identity.
    - Values compare as the driver gives them, so a year equals 365 days, and a boolean in SQLite is
      0 or 1. A time that Python lacks, such as `infinity`, is text.
    - In SQLite, an attached database's tables are `name.table`, and a search index is judged by its
      rows. A database in memory needs `check_same_thread=False`, and as an engine `StaticPool`.
    - In PostgreSQL, a table outside the first schema of the search path is `schema.table`. A
      partition's rows are under its parent.

    Args:
        target: A SQLite file or connection, a database URL, or a SQLAlchemy engine.
        exclude: Tables not to read at all, such as a checkpointer's in the same database.
            `"audit.*"` stands for all the tables of a schema or an attached database.

    >>> import sqlite3
    >>> database = sqlite3.connect(":memory:")
    >>> _ = database.executescript("create table t(id primary key, n); insert into t values(1, 5)")
    >>> SqlWorld(database).snapshot()
    {'t': {1: {'id': 1, 'n': 5}}}
    """

    def __init__(self, target: Any, *, exclude: Iterable[str] = ()) -> None:
        super().__init__(target)
        self._exclude = frozenset([exclude] if isinstance(exclude, str) else exclude)
        self._files: dict[str, str] = {}
        self._engine: Any = None
        self._thread = threading.get_ident()
        if is_engine(target):
            self._engine = target
        elif isinstance(target, sqlite3.Connection):
            self._files = database_files(target)
        elif "://" not in str(target) or str(target).startswith("sqlite:///"):
            self._files = {"main": str(_sqlite_file(os.fspath(target)))}
        else:
            self._engine = _engine(target)

    @property
    def _is_sqlite(self) -> bool:
        return self._engine is None or self._engine.dialect.name == "sqlite"

    @contextmanager
    def _sqlite(self) -> Iterator[sqlite3.Connection]:
        if type(getattr(self._engine, "pool", None)).__name__ == "StaticPool":
            # Everyone shares this connection, and giving it back would roll back their work.
            yield self._engine.pool.connection.driver_connection
            return
        if self._engine is not None:
            with closing(self._engine.raw_connection()) as pooled:
                self._refuse_private_memory(pooled.driver_connection)
                yield pooled.driver_connection
            return
        if isinstance(self.target, sqlite3.Connection):
            with suppress(sqlite3.ProgrammingError):  # it belongs to another thread, or is closed
                self._files = database_files(self.target)
        if not all(self._files.values()):
            try:
                self.target.execute("select 1")
            except sqlite3.ProgrammingError as error:
                raise SetupError(
                    "A database in memory can be read only through its own connection. Keep that "
                    f"open, and make it with check_same_thread=False. {error}"
                ) from None
            yield self.target
            return
        # Through the files, since a connection belongs to one thread. With mode=rw, a database
        # that has gone is an error and is not made anew.
        uris = {name: f"{Path(file).as_uri()}?mode=rw" for name, file in self._files.items()}
        with closing(sqlite3.connect(uris.pop("main"), uri=True)) as connection:
            for name, uri in uris.items():
                connection.execute("attach ? as ?", (uri, name))
            yield connection

    def _refuse_private_memory(self, connection: sqlite3.Connection) -> None:
        """Each connection to `:memory:` has a database of its own, so a new one would be empty."""
        pool = type(self._engine.pool).__name__
        same_thread = pool == "SingletonThreadPool" and threading.get_ident() == self._thread
        shared = self._engine.url.query.get("cache") == "shared"
        if not shared and not same_thread and not database_files(connection)["main"]:
            raise SetupError(
                "This engine gives each thread or connection an empty database in memory. Use a "
                "file, or poolclass=StaticPool with connect_args={'check_same_thread': False}."
            )

    @contextmanager
    def _reader(self) -> Iterator[Reader]:
        """A reader whose queries all see the database at one moment."""
        if self._is_sqlite:
            with (
                self._sqlite() as connection,
                closing(SqliteReader(connection, self._exclude)) as r,
            ):
                yield r
            return
        with self._engine.connect() as pooled:
            pooled = pooled.execution_options(isolation_level="REPEATABLE READ")
            kind = PostgresReader if pooled.dialect.name == "postgresql" else ReflectingReader
            with pooled.begin():
                yield kind(pooled, self._exclude)

    def _parts_and_attached(self) -> tuple[list[str], list[str]]:
        with self._reader() as reader:
            return reader.parts_and_attached()

    def _read_parts(self, spec: Spec, goals: Sequence[Any]) -> list[Any]:
        if type(self).snapshot is not SqlWorld.snapshot:  # a subclass gives it another shape
            return super()._read_parts(spec, goals)
        exact = not spec.ignored  # then a new record has all of its literal values
        with self._reader() as reader:
            return [reader.read_part(goal, exact=exact) for goal in goals]

    def snapshot(self) -> dict[str, Any]:
        """Read every table, in one transaction.

        >>> import sqlite3
        >>> SqlWorld(sqlite3.connect(":memory:")).snapshot()
        {}
        """
        with self._reader() as reader:
            return reader.read_all()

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
        with self._copy_sqlite() if self._is_sqlite else copy_postgres(self._engine) as url:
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
                if attached := list(database_files(source))[1:]:
                    raise ValueError(f"The attached databases {attached} cannot be copied.")
                source.backup(copy)
            yield f"sqlite:///{file}"


def _sqlite_file(name: str) -> Path:
    """The file at a path, or at a URL as SQLAlchemy reads it."""
    file = name.removeprefix("sqlite:///")
    if file != name and not Path(file).is_file():
        file = unquote(urlsplit(file).path) if file.startswith("file:") else file.partition("?")[0]
    if not Path(file).is_file():
        raise FileNotFoundError(f"There is no database or folder at {Path(file).absolute()}.")
    return Path(file).absolute()


def _engine(url: Any) -> Any:
    is_postgres = str(url).startswith("postgres")
    sqlalchemy = require("sqlalchemy", "postgres" if is_postgres else "sql")
    url = sqlalchemy.make_url(url)
    if url.drivername in ("postgres", "postgresql"):
        require("psycopg", "postgres")
        url = url.set(drivername="postgresql+psycopg")
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
