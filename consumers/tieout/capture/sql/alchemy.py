"""A table or view of any database that SQLAlchemy reaches."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tieout.model.errors import ConfigError, Outage, TieoutError, hide, nearest
from tieout.model.messages import Key

try:
    import sqlalchemy as sa
except ImportError:
    raise ConfigError("A source other than PostgreSQL needs SQLAlchemy. Run: pip install 'tieout[sql]'") from None

from tieout.capture.sql.cursor import Bound, Clock, CursorSource
from tieout.capture.sql.dialect import Dialect, Expression, Layout, past, unsized
from tieout.capture.sql.mysql import MySql
from tieout.config import is_secret
from tieout.model.retry import summary
from tieout.model.settings import Settings
from tieout.model.source import Row

_FEWEST_ROWS, _FIRST_ROWS, _MOST_ROWS, _PAGE_BYTES = 10, 100, 10_000, 6_000_000
_CATALOG_SECONDS = 60
_PARAMETERS_PER_STATEMENT = 900  # Oracle takes no more than 1,000 in a list.


class _Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise ConfigError("source.dsn must look like mariadb+pymysql://user:password@host/database.") from None
        if "@" in (parsed.host or ""):
            raise ConfigError("The password in source.dsn has an @. Write it as %40.")
        options = [str(value) for name, value in parsed.query.items() if is_secret(name) or name in ("pwd", "passwd")]
        for secret in filter(None, (parsed.password, *options)):
            hide(secret)
            hide(quote(secret, safe=""))
        self.dialect = (MySql if parsed.get_backend_name() in ("mysql", "mariadb") else Dialect)(parsed)
        try:
            self.engine = self.dialect.engine()
        except ImportError as error:
            raise ConfigError(
                f"The driver for {parsed.drivername} is missing ({error}). Install it, or name another in source.dsn: "
                "mariadb+pymysql:// and mysql+pymysql:// come with pip install 'tieout[sql]'."
            ) from None
        except (sa.exc.ArgumentError, ValueError) as error:
            raise ConfigError(
                f"SQLAlchemy cannot use source.dsn: {summary(error)}. Write it as mariadb+pymysql://user:password@host/db."
            ) from None

    @contextlib.contextmanager
    def connection(self) -> Iterator[sa.Connection]:
        """Its transaction ends with the block, so that no snapshot grows stale and no lock stays."""
        try:
            connection = self.engine.connect()
        except sa.exc.DBAPIError as error:
            raise Outage(f"The source does not let us in: {_cause(error)}. Check it, and source.dsn.") from None
        except TypeError as error:
            raise ConfigError(f"The driver refuses an option in source.dsn: {error}. Remove it.") from None
        try:
            with connection:
                yield connection
        except sa.exc.DBAPIError as error:
            if self.dialect.is_passing(error):
                raise Outage(f"The source did not finish a query: {_cause(error)}.") from None
            raise TieoutError(
                f"The source refuses a query: {_cause(error)}. Grant SELECT, or if the table has changed, "
                "run: tieout setup"
            ) from None


def _cause(error: sa.exc.DBAPIError) -> str:
    return summary(error.orig or error)


def table_names(url: str) -> list[str]:
    """The tables of the URL's own schema. Views are left out, since they have no key."""
    database = _Database(url)
    try:
        with database.connection() as connection:
            return sorted(sa.inspect(connection).get_table_names())
    finally:
        database.engine.dispose()


class _Reader:
    """Some columns of one table, as literals."""

    def __init__(self, source: "SqlSource", table: str, names: Sequence[str]) -> None:
        layout, dialect = source.layout(table), source.database.dialect
        if missing := [name for name in names if name not in layout.fields]:
            raise TieoutError(
                f"{table} has no column {missing[0]!r}. If the source has dropped or renamed it, do the same to the "
                "replica and run: tieout setup"
            )
        schema, _, bare = table.rpartition(".")
        self.table, self.names, self.database = table, list(dict.fromkeys(names)), source.database
        self.columns = sa.table(bare, *map(sa.column, self.names), schema=schema or None).c
        self.codecs = {}
        for name in self.names:
            field = layout.fields[name]
            wanted = source.types.get(name) or unsized(field.type)
            self.codecs[name] = dialect.codec(self.columns[name], field, wanted, source.given)
        # Under its own name, an expression would take the column's place in ORDER BY.
        self.select = sa.select(*(codec.selected.label(f"tieout_{n}") for n, codec in enumerate(self.codecs.values())))

    def parameter(self, name: str, text: str) -> Any:
        value = self.codecs[name].parameter(text)
        return value if isinstance(value, sa.ColumnElement) else sa.literal(value)

    def rows(self, statement: sa.Select[Any]) -> list[Row]:
        with self.database.connection() as connection:
            found = connection.execute(statement).all()
        names = self.names
        rows = [dict(zip(names, row, strict=True)) for row in found]
        for name, codec in self.codecs.items():
            if write := codec.literal:
                for row in rows:
                    if (value := row[name]) is not None:
                        row[name] = write(value)
        return list(rows)

    def pages(self, order: Sequence[str], where: list[Expression], after: Row | None) -> Iterator[list[Row]]:
        """Only the source compares values, so its collation decides what comes next."""
        select, limit = self.select.where(*where).order_by(*(self.columns[name] for name in order)), _FIRST_ROWS
        while True:
            try:
                last = [(self.columns[name], self.parameter(name, after[name])) for name in order] if after else []
            except (ValueError, ArithmeticError):
                raise self._unfit(order) from None
            rows = self.rows((select.where(past(last)) if last else select).limit(limit))
            if any(row[name] is None for name in order for row in rows):
                raise self._unfit(order)
            if rows:
                yield rows
            if len(rows) < limit:
                return
            if after and all(after[name] == rows[-1][name] for name in order):
                raise self._unfit(order)
            after, sample = rows[-1], rows[:: len(rows) // 100 + 1]
            size = sum(len(value) + 8 for row in sample for value in row.values() if value) / len(sample)
            limit = max(_FEWEST_ROWS, min(limit * 10, _MOST_ROWS, int(_PAGE_BYTES / (size + 1))))

    def _unfit(self, order: Sequence[str]) -> TieoutError:
        return TieoutError(
            f"{self.table} cannot be read in the order of {', '.join(order)}: a value is NULL or does not compare "
            "exactly. Give it a `key` that is unique and never NULL."
        )


class SqlSource(CursorSource):
    def __init__(self, name: str, settings: Settings, url: str) -> None:
        super().__init__(name, settings)
        self.database = _Database(url)
        self._forget()

    def _forget(self) -> None:
        self._layouts: dict[str, Layout] = {}
        self._readers: dict[object, _Reader] = {}
        self._expiry = time.monotonic() + _CATALOG_SECONDS

    def layout(self, table: str) -> Layout:
        if table not in self._layouts:
            schema, _, bare = table.rpartition(".")
            with self.database.connection() as connection:
                if not (found := self.database.dialect.layout(connection, schema or None, bare)):
                    known = [] if schema or not self.database.engine.url.database else _names(connection)
                    raise ConfigError(
                        f"The source has no table or view {table} that we may read.{nearest(bare, known)} "
                        "Check its name, the database in source.dsn and the user's rights."
                    )
            self._layouts[table] = found
        return self._layouts[table]

    def describe(self) -> tuple[Mapping[str, str | None], Sequence[str]]:
        self._forget()
        layout, settings = self.layout(self.name), self.settings
        columns = self.chosen({name: field.type for name, field in layout.fields.items()}, layout.key)
        if settings.cursor:
            self.check(self.layout(self._stamped).fields)
        return columns, self.key

    @property
    def _stamped(self) -> str:
        return self.settings.changes or self.name

    def _reader(self, table: str, names: Sequence[str]) -> _Reader:
        if time.monotonic() > self._expiry:
            self._forget()
        identity = table, tuple(names), tuple(self.types.items())
        if identity not in self._readers:
            self._readers[identity] = _Reader(self, table, names)
        return self._readers[identity]

    def clock(self) -> Clock:
        with self.database.connection() as connection:
            return self.database.dialect.clock(connection, self.settings)

    def cursor_type(self) -> str:
        fields, cursor = self.layout(self._stamped).fields, self.settings.cursor or ""
        if cursor not in fields:
            self._forget()
            self.check(fields)
        return unsized(fields[cursor].type)

    def highest(self) -> int | None:
        column = self._reader(self._stamped, [self.settings.cursor or ""]).columns[0]
        with self.database.connection() as connection:
            found = connection.scalar(sa.select(sa.func.max(column)))
        return None if found is None else int(found)

    def _order(self) -> Sequence[str]:
        indexed = self.layout(self.name).key
        return indexed if set(indexed) == set(self.key) else self.key

    def read(self, since: Bound | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        cursor = [] if since is None else [self.settings.cursor or ""]
        table = self.name if since is None else self._stamped
        reader = self._reader(table, [*cursor, *self.key, *(self.types if table == self.name else ())])
        where = [reader.columns[name] >= reader.parameter(name, str(since)) for name in cursor]
        if table != self.name:
            where += [reader.columns[name].is_not(None) for name in self.key]
        last = dict(zip([*cursor, *self.key], after, strict=True)) if after else None
        return reader.pages(list(dict.fromkeys([*cursor, *self._order()])), where, last)

    def unstamped(self) -> Iterator[list[Row]]:
        cursor = self.settings.cursor or ""
        reader = self._reader(self.name, [cursor, *self.key, *self.types])
        for blank in self.database.dialect.blanks(reader.columns[cursor], self.layout(self.name).fields[cursor]):
            yield from reader.pages(self._order(), [blank], None)

    def fetch(self, keys: Sequence[Key]) -> Iterator[Row]:
        reader, step = self._reader(self.name, [*self.key, *self.types]), _PARAMETERS_PER_STATEMENT // len(self.key)
        columns = [reader.columns[name] for name in self.key]
        for start in range(0, len(keys), step):
            values = []
            for key in keys[start : start + step]:
                with contextlib.suppress(ValueError, ArithmeticError):  # no row can have what its column cannot hold
                    values.append([reader.parameter(*part) for part in zip(self.key, key, strict=True)])
            if len(columns) == 1:
                match: Expression = columns[0].in_([value for (value,) in values])
            else:
                each = (sa.and_(*(c == v for c, v in zip(columns, key, strict=True))) for key in values)
                match = sa.or_(sa.false(), *each)
            yield from reader.rows(reader.select.where(match))

    def close(self) -> None:
        self.database.engine.dispose()


def _names(connection: sa.Connection) -> list[str]:
    inspector = sa.inspect(connection)
    return [*inspector.get_table_names(), *inspector.get_view_names()]
