"""A connection with pinned settings, and the statements that run on it."""

import contextlib
import copy
import functools
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, TypeVar, cast

import msgspec
import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row, tuple_row

from tieout.config import Config
from tieout.model.errors import ConfigError, Outage, hide
from tieout.model.retry import summary
from tieout.pg.connection import Connection

T = TypeVar("T")

# Text literals must mean the same everywhere. outbox_sql/triggers.sql pins the same on the capture functions.
_PINNED = {
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "xmloption": "content",
    "array_nulls": "on",
    "standard_conforming_strings": "on",
    "row_security": "off",  # raises where a policy would hide rows
    "default_transaction_isolation": "read committed",
    "jit": "off",
    # Or the server would keep the locks of a host that has vanished for two hours.
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}
_LONGEST_CACHED = 8000  # a longer statement has its values in it, and will not come again
_MOST_PREPARED = 700  # Each table takes three statements. With psycopg's 100, a wide batch would plan them all again.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}


@functools.lru_cache(maxsize=65536)
def quote(*names: str) -> str:
    """A name, or a qualified one, as SQL."""
    return sql.Identifier(*names).as_string()


def quote_all(names: Sequence[str], prefix: str = "") -> str:
    return ", ".join(prefix + quote(name) for name in names)


def literal(text: str) -> str:
    return sql.Literal(text).as_string()


def parse_dsn(dsn: str, side: str) -> dict[str, Any]:
    try:
        parts = conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:  # its message quotes the DSN
        raise ConfigError(f"{side}.dsn is malformed. Write it as postgresql://user:password@host:5432/name.") from None
    # A stray @ or / moves part of the password into the host or port, which errors would then show.
    if "@" in str(parts.get("host", ""))[1:] or re.search(r"[^\d,]", str(parts.get("port", ""))):
        raise ConfigError(f"{side}.dsn is malformed. In a password, write @ as %40, / as %2F and : as %3A.")
    hide(str(parts.get("password") or ""))
    return parts


class Database:
    """One lazy autocommit connection. `@.` in a statement stands for our schema, and $1, $2... for its parameters."""

    def __init__(
        self, dsn: str, side: str, schema: str, settings: Mapping[str, str] | None = None, *, writes: bool = False
    ) -> None:
        self.side = side
        self.schema = schema
        self._parts = parse_dsn(dsn, side)
        self._settings = {**_PINNED, **(settings or {})}
        self._conn: Connection | None = None
        self._writes = writes
        self._depth = 0
        self._patience: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def conn(self) -> Connection:
        # Inside a transaction a lost connection must fail: a new one would carry on outside it.
        if self._conn is None or (self._conn.closed and not self._depth):
            self._conn = self._connect()
        return self._conn

    def impatient(self, seconds: float) -> Self:
        """Before it connects: take a server that has not answered for this long to be away."""
        self._settings["statement_timeout"], self._patience = f"{seconds + 1:.0f}s", seconds
        return self

    def beside(self, schema: str) -> "Database":
        """The same connection, for another pipeline's schema."""
        other = copy.copy(self)
        other.schema, other._conn, other._depth = schema, self.conn, 1
        return other

    def close(self) -> None:
        if self._conn is not None:
            self._conn.close()

    def _connect(self) -> Connection:
        parts = {"application_name": self.schema, **_CONNECTION_DEFAULTS, **self._parts, "client_encoding": "utf8"}
        try:
            conn = Connection.connect(autocommit=True, **parts)
            conn.database, conn.deferred, conn.prepared_max = weakref.proxy(self), [], _MOST_PREPARED
            conn.patience = self._patience
        except psycopg.OperationalError as error:
            reason = summary(error).removeprefix("connection failed: ")
            raise Outage(
                f"Cannot connect to the {self.side}: {reason}. Check {self.side}.dsn and the server."
            ) from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(conn.close)
            pid, read_only = conn.execute(
                "select pg_backend_pid(), current_setting('transaction_read_only')"
            ).fetchall()[0]
            if pid != conn.info.backend_pid:
                raise ConfigError(
                    f"{self.side}.dsn leads to a connection pooler such as PgBouncer. tieout keeps locks and settings "
                    "in its sessions, so point it at PostgreSQL itself."
                )
            if read_only == "on" and self._writes:
                raise Outage(f"The {self.side} is read-only. Point {self.side}.dsn at a primary that takes writes.")
            pin = "select set_config(name, value, false) from unnest(%s::text[], %s::text[]) as pinned (name, value)"
            conn.execute(pin, [list(self._settings), list(self._settings.values())])
            if self._writes:
                conn.read_only = False
            on_failure.pop_all()
        return conn

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction, or a savepoint inside one."""
        conn = self.conn
        self._depth += 1
        try:
            with conn.transaction():
                yield
        except psycopg.Rollback:  # it gets this far only if the connection broke before it could be carried out
            raise Outage(f"The connection to the {self.side} was lost. Try again.") from None
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """For attempts that often fail: psycopg answers a rollback that it sees by dropping its prepared statements."""
        self.run("savepoint attempt")
        try:
            yield
        except Exception:
            self.roll_back_to("attempt")
            raise
        self.run("release attempt")

    def roll_back_to(self, savepoint: str) -> bool:
        """Whether it could be done. If not, the transaction or the connection is gone."""
        self.conn.deferred = []
        with contextlib.suppress(psycopg.OperationalError):
            result = self.conn.pgconn.exec_(f"rollback to {savepoint}; release {savepoint}".encode())
            return result.status == psycopg.pq.ExecStatus.COMMAND_OK
        return False

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """A transaction in which every statement sees the same data."""
        with self.transaction():
            self.run("set transaction isolation level repeatable read")
            yield

    def text(self, statement: str) -> bytes:
        fill = _in_schema if len(statement) < _LONGEST_CACHED else _in_schema.__wrapped__
        return fill(statement, self.schema)

    def run(self, statement: str, *parameters: Any) -> psycopg.RawCursor[Any]:
        return psycopg.RawCursor(self.conn, row_factory=tuple_row).execute(self.text(statement), parameters or None)

    def rows(self, statement: str, *parameters: Any) -> list[Any]:
        return self.run(statement, *parameters).fetchall()

    def stream(self, statement: str, *parameters: Any) -> Iterator[Any]:
        """Rows as they come, for a result that may not fit in memory."""
        return psycopg.RawCursor(self.conn, row_factory=tuple_row).stream(
            self.text(statement), parameters or None, size=50
        )

    def column(self, statement: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, *parameters)]

    def value(self, statement: str, *parameters: Any) -> Any:
        row = self.run(statement, *parameters).fetchone()
        return row[0] if row else None

    def structs(self, model: type[T], statement: str, *parameters: Any) -> list[T]:
        cursor = psycopg.RawCursor(self.conn, row_factory=dict_row).execute(self.text(statement), parameters or None)
        return msgspec.convert(cursor.fetchall(), list[model])  # type: ignore[valid-type]

    def literals(self) -> psycopg.RawCursor[Any]:
        """A cursor whose results are text literals exactly as PostgreSQL prints them, whatever their types."""
        cursor = psycopg.RawCursor(self.conn)
        for oid in {oid for known in self.conn.adapters.types for oid in (known.oid, known.array_oid)}:
            cursor.adapters.register_loader(oid, self.conn.adapters.get_loader(25, psycopg.pq.Format.TEXT))  # type: ignore[arg-type]
        return cursor

    def now(self) -> datetime:
        return cast(datetime, self.value("select now()"))

    def exists(self) -> bool:
        """Whether our schema has been installed."""
        return bool(self.value("select exists (select from pg_namespace where nspname = $1)", self.schema))

    def try_lock(self, name: str) -> bool:
        """Take a lock for this transaction, if it is free."""
        return bool(self.value("select pg_try_advisory_xact_lock(hashtextextended($1, 0))", f"{self.schema} {name}"))

    @contextlib.contextmanager
    def locked(self, name: str, *, wait: bool = True, shared: bool = False) -> Iterator[bool]:
        """Hold a lock for the block. Without `wait`, yields whether it was free."""
        conn, key, kind = self.conn, f"{self.schema} {name}", "_shared" if shared else ""
        taken = (
            self.value(f"select pg_{'' if wait else 'try_'}advisory_lock{kind}(hashtextextended($1, 0))", key)
            is not False
        )
        try:
            yield taken
        finally:
            if taken and not conn.closed:
                self.run(f"select pg_advisory_unlock{kind}(hashtextextended($1, 0))", key)


# Quoted text is skipped, so that "@." in a user's column name or expression stays what it is.
_SCHEMA_MARK = re.compile(r"""E'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|--[^\n]*|(@\.)""")


@functools.lru_cache(maxsize=1024)
def _in_schema(statement: str, schema: str) -> bytes:
    return _SCHEMA_MARK.sub(lambda found: f"{quote(schema)}." if found[1] else found[0], statement).encode()


def source_of(config: Config, settings: Mapping[str, str] | None = None) -> Database:
    if config.source is None:
        raise ConfigError('This needs the source. Add [source] with dsn = "...".')
    return Database(config.source.dsn, config.sides.source, config.capture_schema, settings)


def reader_of(config: Config, settings: Mapping[str, str] | None = None) -> Database:
    """The source, in a session that cannot write. Whatever reads its tables or runs the user's SQL there uses this."""
    return source_of(config, {**(settings or {}), "default_transaction_read_only": "on"})


def target_of(config: Config, settings: Mapping[str, str] | None = None, *, writes: bool = False) -> Database:
    if config.target is None:
        raise ConfigError('This needs a target. Add [target] with dsn = "...".')
    return Database(config.target.dsn, config.sides.target, config.state_schema, settings, writes=writes)
