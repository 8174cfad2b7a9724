"""Finds the keys that may differ: first by buckets, then row by row within the buckets that differ.

Both sides are read at once, a page at a time, into temporary tables in the target. Nothing grows in this process.
"""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tieout.model.errors import Outage
from tieout.model.settings import Buckets
from tieout.model.tables import INTEGERS
from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database, quote
from tieout.reconcile.sides import Seen, Side
from tieout.store.verdicts import Bucket

log = logging.getLogger(__name__)

_ROWS_PER_BUCKET = 500
_ROWS_PER_RANGE = 200
_RANGES_PER_PAGE = 200
_MOST_KEY_VALUES_PER_ROW = 16  # Integer keys that are sparser than this are not paged by range.
_MOST_BUCKETS = 1 << 14
_MOST_NAMED_BUCKETS = 50_000  # with more than this differing, every row is listed
_SPOOL_BYTES = 4_000_000
_PAGE_KEYS = 5000
_REPORT_SECONDS = 5
_LONGEST_STEP_SECONDS = 10  # A step that takes longer has been waiting for the stream, and earns no more rest.


class Stopped(Outage):
    """We were asked to stop, which is no table's fault."""


class Candidate(NamedTuple):
    number: int
    key: tuple[str, ...]
    source: Seen | None
    target: Seen | None


class Pace:
    """Reports progress, stops on request, and rests so that the databases work only `duty` of the time."""

    def __init__(self, table: str, duty: float, stop: threading.Event) -> None:
        self.stop = stop
        self._table, self._duty = table, duty
        self._reported = time.monotonic()

    def step(self, began: float, progress: str) -> None:
        if self.stop.wait(min(time.monotonic() - began, _LONGEST_STEP_SECONDS) * (1 / self._duty - 1)):
            raise Stopped("The reconciliation was stopped.")
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            log.info("Reconciling %s: %s", self._table, progress)


class Comparison:
    def __init__(self, work: Database, sides: tuple[Side, Side], settings: Buckets, rows: int, pace: Pace) -> None:
        self._work, self._sides, self._settings, self._pace = work, sides, settings, pace
        self._mask = min(_MOST_BUCKETS, 1 << max(4, (rows // _ROWS_PER_BUCKET).bit_length())) - 1
        self._pages: dict[Side, list[str]] = {}
        self._shift: int | None = None
        if keys := _dense_keys(sides, rows):
            self._shift = None if settings.by else (len(keys) * _ROWS_PER_RANGE // rows).bit_length()
            self._pages = {side: side.even_pages(keys, rows) for side in sides}
        self._spooling = threading.Lock()
        self.source_rows = self.target_rows = self.candidates = 0
        self.extra = self.changed = 0  # how many of the candidates are extra, and changed

    def run(self, *, existence: bool = True) -> None:
        """Without `existence`, a row that only one side has is no difference."""
        work = self._work
        sums = range(len(self._settings.sum))
        work.run("discard temp")
        work.run(
            "create temp table buckets (source bool, id bigint, label text[], rows bigint, "
            f"hash numeric{''.join(f', s{n} numeric' for n in sums)})"
        )
        work.run("create temp table listed (source bool, key text, bucket bigint, hash bigint, tx text)")
        self._read_both("buckets", self._bucket_query)

        def both(column: str) -> str:
            return (
                f"array[coalesce(sum({column}) filter (where source), 0), coalesce(sum({column}) filter (where not "
                "source), 0)]"
            )

        work.run(
            f"""create temp table differing as
                select id, min(label) as label, {both("rows")} as rows, false as confirmed,
                       array[{", ".join(both(f"s{n}") for n in sums)}]::text[] as sums
                from buckets group by id
                having sum(case when source then rows else -rows end) <> 0 or sum(case when source then hash
                  else -hash end) <> 0"""
        )
        self.source_rows, self.target_rows = map(int, work.value(f"select {both('rows')} from buckets"))
        if ids := work.column(f"select id from differing limit {_MOST_NAMED_BUCKETS + 1}"):
            work.run("create index on differing (id)")
            if self._shift is not None and len(ids) <= _MOST_NAMED_BUCKETS:
                self._pages = {side: self._ranges(side, sorted(ids), self._shift) for side in self._sides}
                ids = []
            self._read_both("listed", lambda side, page: self._row_query(side, page, ids))
        self.candidates = work.run(
            f"""create temp table candidates as
               select row_number() over () as number, key::text[], array_agg(bucket) as buckets,
                      max(hash) filter (where source) as source_hash, max(tx) filter (where source) as source_tx,
                      max(hash) filter (where not source) as target_hash, max(tx) filter (where not source) as target_tx
               from listed group by listed.key
               having max(hash) filter (where source) {"is distinct from" if existence else "<>"} max(hash) filter
                 (where not source)"""
        ).rowcount
        work.run("drop table listed, buckets; create index on candidates (number)")
        in_replica = (
            "select count(*) - count(source_hash), count(source_hash) from candidates where target_hash is not null"
        )
        self.extra, self.changed = work.rows(in_replica)[0]

    def _bucket(self, side: Side) -> str:
        if self._settings.by:
            return side.hash_of(self._settings.by)
        if self._shift is not None:
            return f"({quote(side.key[0])}::bigint >> {self._shift})"
        return f"({side.hash_of(side.key_columns)} & {self._mask})"

    def _ranges(self, side: Side, ids: list[int], shift: int) -> list[str]:
        """Pages that hold just these buckets, which the key's index finds."""
        spans = [f"{quote(side.key[0])} between {id << shift} and {(id + 1 << shift) - 1}" for id in ids]
        groups = (spans[start : start + _RANGES_PER_PAGE] for start in range(0, len(spans), _RANGES_PER_PAGE))
        return [f"({' or '.join(group)}) and {side.window} and {side.present}" for group in groups]

    def _bucket_query(self, side: Side, page: str) -> str:
        by = [side.values[name].sql for name in self._settings.by]
        label = f"array[{', '.join(side.charset.shown(f'{value}::text') for value in by)}]::text[]"
        sums = "".join(f", sum({side.values[name].sql}::numeric)" for name in self._settings.sum)
        return f"""select {side is self._sides[0]}, {self._bucket(side)}, {label}, count(*),
                   sum({side.fingerprint}){sums}
                   from {side.relation} where {page} group by {", ".join(["2", *by])}"""

    def _row_query(self, side: Side, page: str, ids: list[int]) -> str:
        wanted = (
            f"{self._bucket(side)} = any ('{array(ids)}'::bigint[])" if 0 < len(ids) <= _MOST_NAMED_BUCKETS else "true"
        )
        return f"""select {side is self._sides[0]}, array[{", ".join(side.key_literals)}], {self._bucket(side)},
                          {side.fingerprint}, {side.xmin}
                   from {side.relation} where {page} and {wanted}"""

    def _read_both(self, into: str, query: Callable[[Side, str], str]) -> None:
        def read(side: Side) -> None:
            known, pages = self._pages.get(side), []
            for page in known or side.pages():
                began = time.monotonic()
                self._pipe(side.db, query(side, page), into)
                pages.append(page)
                self._pace.step(
                    began, f"{'listing' if into == 'listed' else 'summing'} the {side.db.side}, page {len(pages)}"
                )
            self._pages[side] = pages

        with ThreadPoolExecutor(2, "compare") as pool:
            try:
                list(pool.map(read, self._sides))
            except KeyboardInterrupt:
                self._pace.stop.set()
                raise

    def _pipe(self, db: Database, query: str, into: str) -> None:
        """The statement ends before anything waits for the target, so that it never holds its lock for long."""
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            with db.conn.cursor().copy(db.text(f"copy ({query}) to stdout")) as rows:
                for row in rows:
                    spool.write(row)
            spool.seek(0)
            with self._spooling, self._work.conn.cursor().copy(f"copy {into} from stdin".encode()) as copy:
                shutil.copyfileobj(spool, copy)

    def pages(self) -> Iterator[list[Candidate]]:
        """The candidates that there are now. Those that `look_again` adds come with the next call."""
        first, last = self._work.rows("select coalesce(min(number), 1), coalesce(max(number), 0) from candidates")[0]
        for start in range(first, last + 1, _PAGE_KEYS):
            began = time.monotonic()
            rows = self._work.rows(
                """select number, key, source_hash, source_tx, target_hash, target_tx from candidates
                   where number between $1 and $2 order by number""",
                start,
                min(start + _PAGE_KEYS - 1, last),
            )
            if rows:
                yield [Candidate(number, tuple(key), _seen(*seen[:2]), _seen(*seen[2:])) for number, key, *seen in rows]
                self._pace.step(began, f"confirming key {start:,} of {last:,}")
        self._work.run("delete from candidates where number <= $1", last)

    def look_again(self, candidates: Sequence[Candidate]) -> None:
        """Queue these once more, as they were last seen."""
        columns = [(c.number, *(c.source or (None, None)), *(c.target or (None, None))) for c in candidates]
        self._work.run(
            """insert into candidates
               select number + $6, key, buckets, a, b, c, d from candidates
               join unnest($1::bigint[], $2::bigint[], $3::text[], $4::bigint[], $5::text[]) as seen (number, a, b, c,
                 d)
               using (number)""",
            *arrays(columns, 5),
            self.candidates,
        )

    def confirm(self, candidates: Sequence[Candidate]) -> None:
        self._work.run(
            """update differing set confirmed = true where not confirmed
               and id = any (array(select distinct unnest(buckets) from candidates
                 where number = any ($1::bigint[])))""",
            array([candidate.number for candidate in candidates]),
        )

    def confirmed_buckets(self, limit: int) -> tuple[int, list[Bucket]]:
        """Only these are reported: under live writes, others differ just because they were read at two moments."""
        rows = self._work.rows(
            "select id, label, rows, sums, count(*) over () from differing where confirmed "
            "order by label desc, id limit $1",
            limit,
        )
        buckets = [
            Bucket(
                label or [f"#{id}"],
                (int(counts[0]), int(counts[1])),
                dict(zip(self._settings.sum, map(tuple, sums), strict=True)),
            )
            for id, label, counts, sums, _ in rows
        ]
        return (rows[0][-1] if rows else 0), buckets


def _dense_keys(sides: tuple[Side, Side], rows: int) -> range | None:
    """A dense integer key sorts alike on both sides, so its pages and buckets can be ranges that no scan must find."""
    source, target = sides
    if len(source.key) > 1 or not {source.key_types[0], target.key_types[0].removeprefix("numeric::")} <= INTEGERS:
        return None
    key = quote(source.key[0])
    lowest, highest = source.db.rows(f"select coalesce(min({key}), 0), coalesce(max({key}), 0) from {source.relation}")[
        0
    ]
    return range(lowest, highest) if highest - lowest < rows * _MOST_KEY_VALUES_PER_ROW else None


def _seen(hash: int | None, xmin: str) -> Seen | None:
    return None if hash is None else Seen(hash, xmin)
