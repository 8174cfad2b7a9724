"""The source table and its replica, each described by SQL that gives equal results exactly when the rows are equal."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tieout.apply.conversions import narrows
from tieout.model import flaws
from tieout.model.errors import counted
from tieout.model.tables import NUMBERS, Table
from tieout.pg.arrays import arrays, unnest
from tieout.pg.catalog import qualified
from tieout.pg.charsets import Charset, charset_of
from tieout.pg.db import Database, literal, quote, quote_all
from tieout.pg.mapping import lookback_column
from tieout.pg.row_sql import as_source_prints, key_casts, live, printed

STAGING = "pg_temp"  # the schema of a staged copy
FLAW = '"tieout flaw"'  # its column that says why a row could not be copied whole
_FLAWED = "flawed"  # in place of such a row's xmin
_MOST_NAMED = 10
_PAGE_ROWS = 250_000
# PostgreSQL's own hash sees every bit of these types. That of others does not: it ignores a numeric's sign, and folds
# a bigint or a timestamp to 32 bits. Those are hashed as bytes or as text.
_HASHED_WHOLE = {"smallint", "integer", "date", "boolean", "uuid", "bytea"}
_AS_BYTES = {
    "bigint": "int8send",
    "timestamp with time zone": "timestamptz_send",
    "timestamp without time zone": "timestamp_send",
}


class Value(NamedTuple):
    sql: str
    type: str


class Seen(NamedTuple):
    """A row at one moment. Two sides agree if their hashes do; a row has stood still if its `xmin` has too."""

    hash: int
    xmin: str

    @property
    def is_flawed(self) -> bool:
        """It has a value that no replica can hold, so its copy is to be neither written nor deleted."""
        return self.xmin == _FLAWED


@dataclass(eq=False)
class Side:
    db: Database
    relation: str
    key: Sequence[str]
    key_types: Sequence[str]  # the casts from a source literal to this side's key
    key_literals: Sequence[str]  # the key as the source would print it
    key_columns: Sequence[str]  # its names in `values`
    values: dict[str, Value]  # by the replica's column names
    present: str  # the condition that a row counts
    seed: int
    order: Sequence[str] = ()  # the key, as its index has it
    window: str = "true"
    same_encoding: bool = True
    refresh: Callable[[Sequence[Sequence[str]]], None] | None = None  # of a staged copy, whose rows have no history
    keyed: str = "true"  # the condition that a replica could hold a row's key
    flaw: str | None = None  # what names a row that a replica cannot hold, and why; NULL for any other row

    @property
    def charset(self) -> Charset:
        return charset_of(self.db)

    @property
    def xmin(self) -> str:
        xmin = "'0'" if self.refresh else "xmin::text"
        return f"case when {self.flaw} is null then {xmin} else '{_FLAWED}' end" if self.flaw else xmin

    def flawed(self) -> str | None:
        """What to tell a person of the rows that a replica cannot hold, if there are any."""
        select = f"""select flaw, count(*) over () from (select {self.flaw} as flaw from {self.relation}
                     where ({self.window}) is not false) as found where flaw is not null limit {_MOST_NAMED}"""
        if not (rows := self.db.rows(select) if self.flaw else []):
            return None
        named = "; ".join(flaw for flaw, _ in rows) + "; and more" * (rows[0][1] > len(rows))
        return (
            f"{counted(rows[0][1], 'row')} cannot be copied: {named}. "
            "Mend or delete each in the source, or `exclude` the column, and run: tieout reconcile --repair"
        )

    def only(self, keys: Sequence[Sequence[str]]) -> None:
        parts = zip(arrays(keys, len(self.key)), self.key_types, strict=True)
        wanted = ", ".join(f"unnest({literal(texts)}::text[])::{type}" for texts, type in parts)
        self.window = f"({quote_all(self.key)}) in (select {wanted})"

    def hash_of(self, columns: Sequence[str]) -> str:
        fields = ", ".join(self._hashable(self.values[name]) for name in columns)
        return f"hash_record_extended(row({fields}), {self.seed})"

    def _hashable(self, value: Value) -> str:
        if value.type in _HASHED_WHOLE:
            return value.sql
        if value.type in _AS_BYTES:
            return f"{_AS_BYTES[value.type]}({value.sql})"
        text = f"{value.sql}::text"
        return f'{text} collate "C"' if self.same_encoding else f"convert_to({self.charset.shown(text)}, 'UTF8')"

    @property
    def fingerprint(self) -> str:
        """A record's hash is linear in its fields, so a sum of them would miss rows that swap values. Hash it again.

        It goes in as the seed, of which all 64 bits are mixed; as the value, it would be folded to 32.
        """
        return f"hashint4extended(0, {self.hash_of(list(self.values))})"

    def pages(self) -> Iterator[str]:
        """Conditions that cut the rows into ranges of this side's own key order, so that no statement runs for long."""
        key, past = quote_all(self.order), "true"
        while True:
            select = (
                f"select {key} from {self.relation} where {past} and {self.window} and {self.keyed} "
                f"order by {key} offset {_PAGE_ROWS} limit 1"
            )
            row = self.db.literals().execute(self.db.text(select)).fetchone()
            bound = f"({', '.join(map(literal, row or ()))})"
            yield f"{past} and {self.window} and {self.present}" + (f" and ({key}) < {bound}" if row else "")
            if not row:
                return
            past = f"({key}) >= {bound}"

    def even_pages(self, keys: range, rows: int) -> list[str]:
        """The same, for about so many rows with an integer key in that range. The first and the last have no end."""
        key, cuts = quote(self.key[0]), keys[:: len(keys) * _PAGE_ROWS // rows + 1][1:]
        starts, ends = ["true", *(f"{key} >= {cut}" for cut in cuts)], [*(f"{key} < {cut}" for cut in cuts), "true"]
        return [
            f"{start} and {end} and {self.window} and {self.present}" for start, end in zip(starts, ends, strict=True)
        ]

    def has_null_key(self, nullable: Sequence[str]) -> bool:
        tests = " or ".join(f"{quote(name)} is null" for name in nullable)
        return bool(
            tests and self.db.value(f"select exists (select from {self.relation} where ({tests}) and {self.present})")
        )

    def by_keys(self, columns: str, lock: str = "") -> str:
        """For each key in the first parameters, in order, these columns of its row, or NULLs, whatever the window."""
        names = [f"_k{number}" for number in range(len(self.key))]
        wanted = f"select {unnest(self.key_types, names)}, generate_series(1, cardinality($1::text[])) as _place"
        match = " and ".join(f"{quote(column)} = _wanted.{name}" for column, name in zip(self.key, names, strict=True))
        row = f"select {columns} from {self.relation} where {match} and {self.present} limit 1 {lock}"
        return f"select _row.* from ({wanted}) as _wanted left join lateral ({row}) as _row on true order by _place"

    def look(self, keys: Sequence[Sequence[str]], db: Database | None = None, lock: str = "") -> list[Seen | None]:
        if self.refresh:
            self.refresh(keys)
        rows = (db or self.db).rows(
            self.by_keys(f"{self.fingerprint}, {self.xmin}", lock), *arrays(keys, len(self.key))
        )
        return [None if row[0] is None else Seen(*row) for row in rows]

    def glimpse(self, keys: Sequence[Sequence[str]], width: int) -> list[list[tuple[str, str | None]]]:
        """For each key and column, a hash of the value and the start of its text."""
        starts = {name: self.charset.shown(f"left({value.sql}::text, {width})") for name, value in self.values.items()}
        columns = ", ".join(f"{self.hash_of([name])}::text, {start}" for name, start in starts.items())
        rows = self.db.column(self.by_keys(f"array[{columns}]"), *arrays(keys, len(self.key)))
        return [list(zip(row[::2], row[1::2], strict=True)) if row else [] for row in rows]


def both(table: Table, source: Database, target: Database, seed: int, since: str | None = None) -> tuple[Side, Side]:
    # What the target owns, the other direction compares. The way back to a polled side cannot.
    compared = [name for name in table.mapping if name not in table.theirs or table.settings.sink]
    origins, copies = ({name: _comparable(table, name)[side] for name in compared} for side in (0, 1))
    types, literals = [column.base for column in table.key_columns], [f"concat({quote(name)})" for name in table.key]
    wanted = f"({table.settings.where or 'true'}\n)"
    left = Side(source, qualified(table.source), table.key, types, literals, table.target_key, origins, wanted, seed)
    _set_flawed_apart(left, table)
    literals = as_source_prints(table, [quote(name) for name in table.target_key])
    relation = f"{qualified(table.target)} t"
    right = Side(
        target, relation, table.target_key, key_casts(table), literals, table.target_key, copies, live(table), seed
    )
    same_encoding = source.value("show server_encoding") == target.value("show server_encoding")
    left.order, right.order = table.source.key_order, table.target.key_order
    for side in (left, right):
        side.same_encoding = same_encoding
        if since and (column := lookback_column(table)):
            side.window = f"{side.values[column].sql} >= {literal(since)}"
    return left, right


def keyed(staged: Table) -> str:
    return f"({FLAW} is null or num_nulls({quote_all(staged.key)}) = 0)"


def _set_flawed_apart(source: Side, table: Table) -> None:
    """A flawed row counts as present, so that its copy is not extra. One with a flawed key can have no copy."""
    charset = source.charset
    if table.source.schema == STAGING:  # `where` cannot judge a row that lacks a value
        source.flaw, source.keyed = FLAW, keyed(table)
        source.present = f"({FLAW} is not null or {source.present})"
    elif charset.has_gaps:
        key = f"left(concat_ws(', ', {', '.join(map(charset.shown, source.key_literals))}), 200)"
        causes = " ".join(
            f"when not {charset.fits(f'{quote(name)}::text')} then {literal(f'{name} {flaws.foreign_byte()}')}"
            for name in dict.fromkeys([*table.key, *table.inputs(list(source.values))])
        )
        flaw = f"'key ' || {charset.shown(key)} || ', whose column ' || case {causes} end"
        source.flaw = f"case when {source.present} then {flaw} end"
        source.keyed = " and ".join(map(charset.fits, source.key_literals))
    else:
        return
    source.present = f"{source.present} and {source.keyed}"


def _comparable(table: Table, name: str) -> tuple[Value, Value]:
    """One column of the replica, and what it should hold, brought to one type without losing a difference."""
    target, copy = table.target.column(name), quote(name)
    if (digits := table.settings.digits.get(table.theirs.get(name, ""))) is not None:
        left, right = (f"round({side}::text::numeric, {digits})" for side in (quote(table.theirs[name]), copy))
        return Value(left, "numeric"), Value(right, "numeric")
    if not table.is_plain(name):
        computed = f"({table.mapping[name]}\n)::{target.sized if target.builtin else 'text'}"
        return Value(computed, target.portable), Value(copy, target.portable)
    source = table.source.column(table.mapping[name])
    origin = quote(source.name)
    if source.sized == target.sized == "bpchar":  # with no length, its trailing spaces are data, which a cast drops
        left, right, type = f"({printed(origin)})", f"({printed(copy)})", "text"
    elif source.sized == target.sized or (source.base == target.base and source.category in "DST"):
        left, right, type = origin, copy, source.base
    elif {source.base, target.base} <= NUMBERS:
        left, right, type = f"trim_scale({origin}::text::numeric)", f"trim_scale({copy}::text::numeric)", "numeric"
    elif narrows(source, target):
        left, right, type = origin, f"{copy}::text::{source.base}", source.base
    else:
        text = f"({printed(origin)})"  # as the ledger has it
        left = f"{text}::{target.base if target.category == 'S' else target.sized}" if target.builtin else text
        right, type = copy, target.portable
    return Value(left, type), Value(right, type)
