"""A PostgreSQL table or view that we may only read, as a `Source`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tieout.capture.row_text import literal
from tieout.capture.sql.cursor import Bound, Clock, CursorSource
from tieout.model.errors import ConfigError
from tieout.model.messages import Key
from tieout.model.settings import Settings
from tieout.model.source import Page, Row
from tieout.model.tables import Shape
from tieout.pg import catalog
from tieout.pg.arrays import arrays, unnest
from tieout.pg.charsets import charset_of
from tieout.pg.db import Database, quote, quote_all
from tieout.pg.spool import detached, paged

_PAGE_ROWS = 10_000
# Anyone may see that a transaction is open. When it began is shown only to its own role and to pg_read_all_stats.
_OPEN = """
select l.virtualxid, xact_start from pg_locks l join pg_stat_activity using (pid)
where locktype = 'virtualxid' and l.virtualxid = virtualtransaction and pid <> pg_backend_pid()
  and datname = current_database() and usesysid is not null and coalesce(backend_type, '') !~ 'walsender|autovacuum'
union all
select gid, null from pg_prepared_xacts where database = current_database()
"""
_NOW = "select case when pg_is_in_recovery() then coalesce(pg_last_xact_replay_timestamp(), now()) else now() end"


class PostgresSource(CursorSource):
    def __init__(self, name: str, settings: Settings, db: Database, shape: Shape) -> None:
        super().__init__(name, settings)
        self._db, self._shape = db, shape
        self._log = (
            catalog.require(db, self.settings.changes, views=True)
            if self.settings.changes
            else catalog.require(db, str(shape), views=True)
        )
        self._settled: tuple[object, int] | None = None  # a connection, and the xid below which it has read all

    def describe(self) -> tuple[Mapping[str, str | None], Sequence[str]]:
        if self.settings.cursor:
            self.check(self._log.shape.names)
            for name in set(self.key) - set(self._log.shape.names):
                raise ConfigError(
                    f"The change table {self._log.shape} lacks {name}, which is in the key. Check `changes`."
                )
        return {column.name: column.type for column in self._shape.columns}, self.key

    def clock(self) -> Clock:
        return Clock(self._db.value(_NOW), dict(self._db.rows(_OPEN)))

    def cursor_type(self) -> str:
        return self._log.shape.column(self.settings.cursor or "").base

    def highest(self) -> int | None:
        found = self._db.value(
            f"select max({quote(self.settings.cursor or '')}) from {catalog.qualified(self._log.shape)}"
        )
        return None if found is None else int(found)

    def poll(self, cursor: Any) -> Iterator[Page]:
        settled = (self._db.conn, int(self._db.value("select pg_snapshot_xmin(pg_current_snapshot())::text")))
        yield from super().poll(cursor)
        whole = cursor and not (cursor.get("after") or cursor.get("rested"))  # no row was skipped
        self._settled = settled if whole and not self._log.shape.is_view else None

    def read(self, since: Bound | None, after: Sequence[str] | None) -> Iterator[list[Row]]:
        stamp = [self.settings.cursor] if self.settings.cursor and since is not None else []
        shape, order = self._log.shape if stamp else self._shape, [*stamp, *self.key]
        names = list(dict.fromkeys([*order, *(() if stamp and self.settings.changes else self._shape.names)]))
        news = self._news() if stamp else "true"
        while True:
            start = [(after[0] if after else literal(since))] if stamp else []
            wanted = [f"{quote(name)} >= $1{'::bigint' * isinstance(since, int) * (not after)}" for name in stamp]
            if after:
                marks = ", ".join(f"${number}" for number in range(len(start) + 1, len(start) + len(after) + 1))
                wanted.append(f"({quote_all(order)}) > ({marks})")
            select = f"""select {self._columns(names)} from {catalog.qualified(shape)}
                         where {" and ".join([*wanted, news])} order by {quote_all(order)} limit {_PAGE_ROWS * 10}"""
            count = 0
            for page in self._pages(select, [*start, *(after or ())], names):
                after, count = [page[-1][name] for name in order], count + len(page)
                yield page
            if count < _PAGE_ROWS * 10:
                return

    def unstamped(self) -> Iterator[list[Row]]:
        wanted = f"{quote(self.settings.cursor or '')} is null and {self._news()}"
        select = f"select {self._columns(self._shape.names)} from {catalog.qualified(self._shape)} where {wanted}"
        nullable = self._log.shape.column(self.settings.cursor or "").nullable
        return self._pages(select, [], self._shape.names) if nullable else iter(())

    def _news(self) -> str:
        """Rows that this connection has read before need not travel again."""
        known = self._settled and self._settled[0] is self._db.conn
        return f"age(xmin) <= age('{self._settled[1] & 0xFFFFFFFF}'::xid)" if self._settled and known else "true"

    def _columns(self, names: Sequence[str]) -> str:
        return charset_of(self._db).columns(names)

    def _pages(self, select: str, parameters: list[Any], names: list[str]) -> Iterator[list[Row]]:
        rows = charset_of(self._db).literals(self._db, select, parameters)
        for page in detached(paged(rows, _PAGE_ROWS, lambda row: sum(map(len, filter(None, row))))):
            yield [dict(zip(names, row, strict=True)) for row in page]

    def fetch(self, keys: Sequence[Key]) -> Iterable[Row]:
        wanted = unnest([self._shape.column(name).base for name in self.key], [f"_{n}" for n in range(len(self.key))])
        select = f"""select {self._columns(self._shape.names)} from {catalog.qualified(self._shape)}
                     where ({quote_all(self.key)}) in (select {wanted})"""
        for page in self._pages(select, arrays(keys, len(self.key)), self._shape.names):
            yield from page
