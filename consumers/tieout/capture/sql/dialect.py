"""What differs between the databases that SQLAlchemy reaches: their types, catalogs and clocks."""

import re
import warnings
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from tieout.capture.row_text import literal
from tieout.capture.sql.cursor import Clock
from tieout.model.settings import Settings
from tieout.model.tables import INTEGERS
from tieout.model.times import zone

ZONED, ZONELESS = "timestamp with time zone", "timestamp without time zone"
Expression = sa.ColumnElement[Any]


class Field(Struct, frozen=True):
    """A column of the source."""

    type: str  # the PostgreSQL type that holds its values
    native: Any  # the dialect's own description
    nullable: bool


class Layout(Struct, frozen=True):
    fields: dict[str, Field]
    key: list[str]  # the primary key, in the order of its index


class Codec(Struct, frozen=True):
    selected: Expression
    literal: Callable[[Any], str | None] | None  # of what is selected, unless it is text that PostgreSQL reads
    parameter: Callable[[str], Any]  # a literal as a value that compares with the column exactly, and by its index


def unsized(type: str) -> str:
    return type.partition("(")[0]


def unhex(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("\\x").replace("-", ""))


def whole(text: str) -> int:
    return int(text == "t") if text in ("t", "f") else int(re.sub(r"\.0*$", "", text))


# The first that fits. Floats are doubles, since SQL Server's FLOAT and SQLite's REAL are.
_TYPES: list[tuple[Any, str]] = [
    (sa.Boolean, "boolean"),
    (sa.Integer, "bigint"),
    (sa.Float, "double precision"),
    (sa.Numeric, "numeric"),
    (sa.Date, "date"),
    (sa.Time, "time without time zone"),
    (sa.Interval, "interval"),
    (sa.Uuid, "uuid"),
    ((sa.LargeBinary, sa.BINARY, sa.VARBINARY), "bytea"),
]
_NAMED = {
    ("mssql", "DATETIMEOFFSET"): ZONED,
    ("mssql", "MONEY"): "numeric",
    ("mssql", "SMALLMONEY"): "numeric",
    ("mssql", "TIMESTAMP"): "bytea",
    ("oracle", "INTEGER"): "numeric",  # it has 38 digits
    ("oracle", "NUMBER"): "numeric",
    ("oracle", "FLOAT"): "numeric",
    ("oracle", "INTERVAL"): "interval",
    ("oracle", "RAW"): "bytea",
}
_PARAMETERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(INTEGERS, whole),
    "boolean": lambda text: bool(whole(text)),
    "numeric": Decimal,
    "double precision": float,
    "date": date.fromisoformat,
    "time without time zone": time.fromisoformat,
    ZONED: datetime.fromisoformat,
    ZONELESS: datetime.fromisoformat,
    "bytea": unhex,
}
_UTC_NOW = {
    "mssql": "sysutcdatetime()",
    "oracle": "sys_extract_utc(systimestamp)",
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f', 'now')",
}


class Dialect:
    """Any database, by SQLAlchemy's reflection and its driver's own values."""

    def __init__(self, url: sa.URL) -> None:
        self.url, self.backend = url, url.get_backend_name()

    def engine(self, **options: Any) -> sa.Engine:
        return sa.create_engine(self.url, pool_recycle=600, hide_parameters=True, **options)

    def is_passing(self, error: sa.exc.DBAPIError) -> bool:
        """Whether waiting can help."""
        return error.connection_invalidated or isinstance(error, sa.exc.OperationalError)

    def layout(self, connection: sa.Connection, schema: str | None, name: str) -> Layout | None:
        inspector = sa.inspect(connection)
        try:
            with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # an unknown type is text
                columns = inspector.get_columns(name, schema)
        except sa.exc.NoSuchTableError:
            return None
        fields = {c["name"]: Field(self._type(c["type"]), c["type"], c["nullable"]) for c in columns}
        return Layout(fields, inspector.get_pk_constraint(name, schema)["constrained_columns"])

    def _type(self, native: Any) -> str:
        if named := _NAMED.get((self.backend, type(native).__name__)):
            return named
        if isinstance(native, sa.DateTime):
            return ZONED if native.timezone else ZONELESS
        return next((type for kind, type in _TYPES if isinstance(native, kind)), "text")

    def codec(self, column: Expression, field: Field, wanted: str, settings: Settings) -> Codec:
        """`wanted` is the type that the literals must suit."""
        parse = _PARAMETERS.get(field.type, str)
        if field.type.startswith(("date", "time")):
            if self.backend == "sqlite":  # they are text there, and compare as text
                return Codec(column, literal, str)
            if self.backend == "mssql":  # its ticks are finer than Python's, so a value that came back would not tie
                text = sa.func.convert(sa.literal_column("varchar(40)"), column, sa.literal_column("126"))
                return Codec(text, None, lambda value: sa.cast(sa.literal(value.replace(" ", "T", 1)), field.native))
        if wanted == "boolean" and field.type in (*INTEGERS, "numeric", "boolean"):
            return Codec(column, lambda value: "t" if value else "f", parse if field.type == "boolean" else whole)
        return Codec(column, literal, parse)

    def blanks(self, column: Expression, field: Field) -> list[Expression]:
        """The ways in which a row can have no stamp."""
        return [column.is_(None)] if field.nullable else []

    def clock(self, connection: sa.Connection, settings: Settings) -> Clock:
        utc = _UTC_NOW.get(self.backend)
        found = connection.scalar(sa.select(sa.literal_column(utc) if utc else sa.func.current_timestamp()))
        now = datetime.fromisoformat(str(found))
        return Clock(now if now.tzinfo else now.replace(tzinfo=UTC if utc else zone(settings.timezone or "UTC")))


def past(columns: Sequence[tuple[Expression, Any]]) -> Expression:
    """(a, b) > (x, y), which Oracle and SQL Server lack and MariaDB finds no index for."""
    ties = [column == value for column, value in columns]
    steps = sa.or_(*(sa.and_(*ties[:n], column > value) for n, (column, value) in enumerate(columns)))
    return sa.and_(columns[0][0] >= columns[0][1], steps) if len(columns) > 1 else steps
