"""The SQL engine, transactions and migrations, on SQLite or PostgreSQL."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from rilievo.errors import SetupError
from rilievo.settings import Settings

LOCK_TIMEOUT_S = 30
_MIGRATION_LOCK_ID = 0x52494C49  # arbitrary, but the same in all replicas
_alembic_lock = threading.Lock()  # Alembic's `op` is a global
_AUTO_VACUUM_FULL = 1
_MAX_IDLE_WAL_BYTES = 16 << 20
_log = logging.getLogger(__name__)


def _get_database_url(settings: Settings, owner: str) -> URL:
    """Return the configured URL, else that of a SQLite file per `owner`, so that owners do not share a write lock."""
    if settings.database_url is None:
        return URL.create("sqlite", database=str(settings.data_dir / f"{owner}.db"))
    try:
        url = make_url(settings.database_url.get_secret_value())
    except (ArgumentError, ValueError):
        raise SetupError("RILIEVO_DATABASE_URL is not a URL like postgresql://user:password@host/name.") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise SetupError("RILIEVO_DATABASE_URL must start with postgresql://, or with sqlite:/// and a file's path.")


def open_database(settings: Settings, owner: str) -> Engine:
    """Create the engine for the tables of `owner`. Use it with `begin_read` and `begin_write`, then `dispose` it."""
    url = _get_database_url(settings, owner)
    # Parameters are hidden because error messages are logged.
    if url.drivername != "sqlite":
        return create_engine(url, hide_parameters=True, pool_pre_ping=True, connect_args={"connect_timeout": 5})
    path = Path(str(url.database))
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise SetupError(f"Cannot create the database {path}: {error.strerror}.") from error
    connect_args = {"timeout": LOCK_TIMEOUT_S, "isolation_level": None}
    engine = create_engine(url, hide_parameters=True, max_overflow=-1, connect_args=connect_args)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # The switch to WAL does not honour the lock timeout, and replicas that start concurrently all attempt it.
    deadline = time.monotonic() + LOCK_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.executescript("PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON;")
    connection.execute(f"PRAGMA journal_size_limit={_MAX_IDLE_WAL_BYTES}")


def enable_auto_vacuum(engine: Engine) -> None:
    """Make a SQLite file shrink whenever rows are deleted. The first call on a file rewrites it."""
    if engine.name != "sqlite":
        return
    with engine.connect() as connection:
        if connection.exec_driver_sql("PRAGMA auto_vacuum").scalar() == _AUTO_VACUUM_FULL:
            return
        try:
            connection.exec_driver_sql("PRAGMA auto_vacuum=FULL")
            connection.exec_driver_sql("VACUUM")
        except OperationalError as error:  # the rewrite needs free disk space, and the database works without it
            _log.warning("VACUUM failed and will run at the next start", extra={"fields": {"error": str(error.orig)}})
    truncate_wal(engine)


def is_resource_error(error: BaseException) -> bool:
    """Return whether a statement failed on a full or failing disk, a lock timeout or a lost connection."""
    if not isinstance(error, DBAPIError):
        return False
    sqlite_code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF  # without the extended code
    return (
        error.connection_invalidated
        or sqlite_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
        or getattr(error.orig, "sqlstate", None) in ("53100", "53300")  # disk_full, too_many_connections
    )


@contextmanager
def begin_read(engine: Engine) -> Iterator[Connection]:
    """Open a read transaction with snapshot isolation."""
    with engine.connect() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


@contextmanager
def begin_write(engine: Engine) -> Iterator[Connection]:
    """Open a transaction that is durable when the block exits. On SQLite it takes the write lock at its start."""
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


def read_database_time(connection: Connection) -> float:
    """Return the Unix time in seconds by the database's clock, which all its clients share."""
    if connection.engine.name == "sqlite":
        return time.time()
    return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())


def truncate_wal(engine: Engine) -> bool:
    """Truncate SQLite's write-ahead log, which retains deleted rows. Return False if a reader blocked it."""
    if engine.name != "sqlite":
        return True
    with engine.connect() as connection:
        # While it waits for readers, a checkpoint blocks every writer.
        connection.exec_driver_sql("PRAGMA busy_timeout=1000")
        try:
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout={LOCK_TIMEOUT_S * 1000}")


def run_migrations(engine: Engine, directory: Path, version_table: str) -> None:
    """Apply the Alembic revisions in `directory` (which needs no env.py) atomically, one replica at a time.

    The revisions are numbered from 1, so a current database is recognised without Alembic, which is slow to import.
    """
    if _read_revision(engine, version_table) == str(len(list(directory.glob("[a-z]*.py")))):
        return

    from alembic.config import Config
    from alembic.runtime.environment import EnvironmentContext
    from alembic.script import ScriptDirectory
    from alembic.util import CommandError

    scripts = ScriptDirectory(directory, version_locations=[directory])
    environment = EnvironmentContext(Config(), scripts, fn=lambda current, _: scripts._upgrade_revs("head", current))
    try:
        with _alembic_lock, begin_write(engine) as connection, environment:
            if engine.name != "sqlite":
                connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _MIGRATION_LOCK_ID})
            environment.configure(connection, version_table=version_table)
            environment.run_migrations()
    except CommandError as error:
        raise SetupError(f"The database schema is from a later release of Rilievo ({error}). Upgrade.") from error
    except DBAPIError as error:
        raise SetupError(f"Cannot use the database at {engine.url}: {error.orig}") from error


def _read_revision(engine: Engine, version_table: str) -> str | None:
    """Return the schema's revision, or None if the query fails, as it does in a new database."""
    try:
        with engine.connect() as connection:
            return connection.scalar(text(f"SELECT version_num FROM {version_table}"))  # type: ignore[no-any-return]
    except DBAPIError:
        return None
