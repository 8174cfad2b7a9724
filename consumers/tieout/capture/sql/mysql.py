"""MariaDB and MySQL. The server prints the values, since drivers round floats and turn zero dates into NULL."""

import re
import secrets
import struct
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from tieout.capture.row_text import literal
from tieout.capture.sql.cursor import Clock
from tieout.capture.sql.dialect import ZONED, ZONELESS, Codec, Dialect, Expression, Field, Layout, unhex, unsized, whole
from tieout.config.kinds import TopicSettings
from tieout.model.settings import Settings
from tieout.model.tables import INTEGERS

# As Debezium's messages are decoded. Whole numbers have a signed type and an unsigned one.
_WHOLE = {
    "tinyint": ("smallint", "smallint"),
    "smallint": ("smallint", "integer"),
    "mediumint": ("integer", "integer"),
    "int": ("integer", "bigint"),
    "bigint": ("bigint", "numeric(20,0)"),
    "year": ("integer", "integer"),
}
_TYPES = {
    "float": "real",
    "double": "double precision",
    "date": "date",
    "time": "interval",
    "datetime": ZONELESS,
    "timestamp": ZONED,
    "uuid": "uuid",
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector"), "bytea"),
}
_is_shape = re.compile(r"geom\w+|(multi)?(point|linestring|polygon)").fullmatch
_SESSION = (
    "set time_zone = '+00:00', sql_mode = '', sql_select_limit = 18446744073709551615",
    "set session transaction isolation level read committed, read only",
)
_COLUMNS = sa.text(
    "select column_name, column_type, is_nullable = 'YES' from information_schema.columns "
    "where table_schema = coalesce(:schema, database()) and table_name = :name order by ordinal_position"
)
_KEY = sa.text(
    "select column_name from information_schema.statistics where table_schema = coalesce(:schema, database()) "
    "and table_name = :name and index_name = 'PRIMARY' order by seq_in_index"
)
# trx_started is in the machine's zone, whatever the session's is.
_OPEN = (
    "select /* {} */ trx_mysql_thread_id = connection_id(), trx_query, concat(trx_mysql_thread_id, ' ', trx_id), "
    "trx_started, convert_tz(trx_started, 'SYSTEM', '+00:00') from information_schema.innodb_trx"
)
_DENIED = 1227
# Too many connections, shutdown, lock timeout, deadlock, interruption, a changed table, a killed connection, timeouts.
_PASSING = {1040, 1053, 1205, 1213, 1317, 1412, 1927, 1969, 3024}
_LISTED_EVERY = 0.5
# For each server: when its transactions were last asked for, and the last list that was fresh.
_lists: dict[sa.URL, tuple[float, Clock | None]] = {}


class MySql(Dialect):
    _may_list = True

    def engine(self, **options: Any) -> sa.Engine:
        if self.url.get_driver_name() in ("pymysql", "mysqldb"):
            usual = {"connect_timeout": 10, "read_timeout": 600, "charset": "utf8mb4"}
            options["connect_args"] = {name: value for name, value in usual.items() if name not in self.url.query}
        engine = super().engine(**options)
        sa.event.listen(engine, "connect", _pin, insert=True)
        return engine

    def is_passing(self, error: sa.exc.DBAPIError) -> bool:
        return error.connection_invalidated or _code(error) in _PASSING

    def layout(self, connection: sa.Connection, schema: str | None, name: str) -> Layout | None:
        table = {"schema": schema, "name": name}
        columns = connection.execute(_COLUMNS, table)
        fields = {column: Field(_type(declared), declared, bool(nullable)) for column, declared, nullable in columns}
        return Layout(fields, list(connection.scalars(_KEY, table))) if fields else None

    def codec(self, column: Expression, field: Field, wanted: str, settings: Settings) -> Codec:
        kind = _kind(field.native)
        padded = kind in ("bit", "year") or "zerofill" in field.native
        number = column.op("+")(sa.literal_column("0")) if padded else column
        if kind in _WHOLE or kind == "bit":
            if wanted == "boolean":
                return Codec(_text(number), lambda value: "f" if value == "0" else "t", whole)
            if kind == "bit" and wanted not in (*INTEGERS, "numeric"):
                width = int(field.native[4:].partition(")")[0])
                return Codec(_text(number), lambda value: f"{int(value):0{width}b}", lambda text: int(text, 2))
            return Codec(_text(number), None, whole)
        if kind == "decimal":
            return Codec(_text(number), None, Decimal)
        if kind in ("float", "double"):  # a FLOAT itself prints only six digits
            single = kind == "float"
            return Codec(_text(column.op("+")(sa.literal_column("0e0"))), None, _single if single else float)
        if kind in ("date", "datetime", "timestamp"):
            return _moments(column, field, wanted, settings)
        if field.type == "bytea":
            return Codec(column, bytes.hex if wanted == "uuid" else literal, unhex)
        if _is_shape(kind):
            return Codec(column, _ewkb, str)
        if kind in ("enum", "set"):
            return Codec(column, None, _ordinal(field.native))
        return Codec(column if kind.endswith(("char", "text")) else _text(column), None, str)

    def blanks(self, column: Expression, field: Field) -> list[Expression]:
        zero = [column == "0000-00-00"] if field.type in ("date", ZONED, ZONELESS) else []
        return super().blanks(column, field) + zero

    def clock(self, connection: sa.Connection, settings: Settings) -> Clock:
        """InnoDB renews its list of transactions only when nobody has read it for 0.1 s, so all tables share one."""
        now = connection.exec_driver_sql("select utc_timestamp(6)").scalar_one().replace(tzinfo=UTC)
        asked, listed = _lists.get(self.url, (-_LISTED_EVERY, None))
        if self._may_list and time.monotonic() - asked >= _LISTED_EVERY:
            _lists[self.url] = time.monotonic(), listed
            listed = self._list(connection, now) or listed
            if self._may_list:
                _lists[self.url] = time.monotonic(), listed
            else:  # so that the next table finds that out for itself
                _lists.pop(self.url, None)
        if not self._may_list:
            return Clock(now)
        if listed is None:
            return Clock(now, {"unlisted": None})
        return Clock(now, listed.open | ({} if listed.now == now else {f"after {listed.now}": listed.now}))

    def _list(self, connection: sa.Connection, now: datetime) -> Clock | None:
        """None if the list is an old one: a fresh one has the very query that asks for it."""
        token = secrets.token_hex(8)
        connection.exec_driver_sql("set transaction isolation level repeatable read")
        connection.exec_driver_sql("start transaction with consistent snapshot")
        try:
            rows = connection.exec_driver_sql(_OPEN.format(token)).all()
        except sa.exc.DBAPIError as error:
            if _code(error) != _DENIED:
                raise
            self._may_list = False
            return None
        if not any(token in (row[1] or "") for row in rows):
            return None
        # It counts whole seconds, by a clock that may lag a tick.
        began = {f"{name} {local}": utc.replace(tzinfo=UTC) for ours, _, name, local, utc in rows if not ours}
        return Clock(now, {name: moment - timedelta(seconds=1) for name, moment in began.items()})


def _pin(connection: Any, _: object) -> None:
    cursor = connection.cursor()
    for statement in _SESSION:
        cursor.execute(statement)
    cursor.close()


def _code(error: sa.exc.DBAPIError) -> object:
    return getattr(error.orig, "errno", None) or next(iter(getattr(error.orig, "args", ())), None)


def _kind(declared: str) -> str:
    return unsized(declared).split()[0]


def _type(declared: str) -> str:
    kind, size = _kind(declared), declared.partition("(")[2].partition(")")[0]
    if kind in _WHOLE:
        return _WHOLE[kind]["unsigned" in declared]
    if kind == "bit":
        return "boolean" if size == "1" else f"bit({size})"
    return f"numeric({size})" if kind == "decimal" else _TYPES.get(kind, "text")


def _text(value: Expression) -> Expression:
    return sa.cast(value, sa.CHAR)


def _single(text: str) -> float:
    return float(struct.unpack("f", struct.pack("f", float(text)))[0])


def _moments(column: Expression, field: Field, wanted: str, settings: Settings) -> Codec:
    """A zero date is -infinity, except beside a Debezium topic, where it has become NULL or the epoch."""
    suffix = "+00" if field.type == ZONED else ""
    zero: str | None = "-infinity"
    if isinstance(settings, TopicSettings):
        zero = None if field.nullable else "1970-01-01" if field.type == "date" else f"1970-01-01 00:00:00{suffix}"

    def written(value: str) -> str | None:
        return zero if value.startswith("0000-00-00") and not value.strip("0-:. ") else value + suffix

    def parameter(text: str) -> str:
        return "0000-00-00" if text == "-infinity" else text.partition("+")[0]

    return Codec(_text(column), None if wanted == "text" else written, parameter)


def _ordinal(declared: str) -> Callable[[str], int]:
    """An ENUM or a SET sorts by its number, but compares with text as text."""
    members = [m.replace("''", "'").replace("\\\\", "\\") for m in re.findall(r"'((?:[^']|'')*)'", declared)]
    if declared.startswith("set"):
        return lambda text: sum(1 << members.index(member) for member in text.split(",") if member)
    return lambda text: members.index(text) + 1 if text or text in members else 0


def _ewkb(stored: bytes) -> str:
    """The server keeps the SRID in front of little-endian WKB."""
    srid, wkb = stored[:4], stored[4:]
    return (wkb[:4] + bytes([wkb[4] | 0x20]) + srid + wkb[5:] if any(srid) else wkb).hex().upper()
