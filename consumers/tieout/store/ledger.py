"""One table's ledger: key -> version, event_id and raw image. It decides which changes are news."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from tieout.model.messages import NO_IMAGE, Change, log_version
from tieout.pg.arrays import array, arrays, unnest
from tieout.pg.db import Database
from tieout.store import layouts, log_order
from tieout.store.changelog import ChangePage

Entry = tuple[int | None, UUID | None, str | None]  # version, event_id and image; all None for an unknown key
# A repair has this event_id. It has read the row itself, so no change of its version outranks it.
REPAIRED = UUID(int=0)
_EXACT_TYPES = {"bigint", "uuid", "date", "text", "character varying", "boolean", "bytea"}


class Spelling(NamedTuple):
    """One way to write a key, and the ledger's entry for that key."""

    key: int  # the same for all the spellings of a key that were asked about together
    given: str
    stored: str
    version: int | None
    live: bool


class Guard(Enum):
    """When an incoming change `s` replaces the ledger's `l`."""

    NEWER = f"""s.version > l.version and (s.event_id = l.event_id) is not true
                or s.version = l.version and l.event_id not in (s.event_id, '{REPAIRED}')"""
    # A held change may be in the ledger already, with only its projection still to do.
    RELEASED = f"s.version > l.version or s.version = l.version and l.event_id is distinct from '{REPAIRED}'"
    ALWAYS = "true"  # for a caller that has compared under the table's exclusive lock


class Ledger:
    """Writers of one key never race: a key lives in one partition, and any other writer locks the whole table."""

    def __init__(self, table_id: int, key_types: Sequence[str], version_type: str) -> None:
        self._table_id = table_id
        self.name = f"@.ledger_{table_id}"
        self.key_types = key_types
        self.version_type = version_type
        self.keys = [f"k{number}" for number in range(1, len(key_types) + 1)]
        # 1.0 and 1.00 are one key, but two texts, and so two partitions.
        self.loose = any(type not in _EXACT_TYPES and not type.startswith("timestamp") for type in key_types)
        self.same_key = " and ".join(f"l.{key} = s.{key}" for key in self.keys)
        self.key_literals = f"array[{', '.join(f'concat(l.{key})' for key in self.keys)}]"
        self.key_rows = unnest(key_types, self.keys)

    def create(self, db: Database) -> None:
        keys = ", ".join(f"{key} {type}" for key, type in zip(self.keys, self.key_types, strict=True))
        # PostgreSQL's own compression is most of what a large row costs to write.
        has_lz4 = db.value("select 'lz4' = any (enumvals) from pg_settings where name = 'default_toast_compression'")
        db.run(
            f"""create table {self.name} ({keys}, version {self.version_type} not null, event_id uuid,
                                          image text {"compression lz4" if has_lz4 else ""},
                                          primary key ({", ".join(self.keys)})) with (fillfactor = 85)"""
        )

    def retype(self, db: Database) -> None:
        """Keys that the new types make one keep a single entry: a row before a deletion, and then the newest."""
        if self.loose:
            casts = ", ".join(f"{key}::text::{type}" for key, type in zip(self.keys, self.key_types, strict=True))
            rank = f"row_number() over (partition by {casts} order by image is null, version desc)"
            twins = f"select ctid from (select ctid, {rank} as rank from {self.name}) as ranked where rank > 1"
            db.run(f"delete from {self.name} where ctid = any (array({twins}))")
        for key, type in zip(self.keys, self.key_types, strict=True):
            db.run(f"alter table {self.name} alter {key} type {type} using {key}::text::{type}")

    def restart(self, db: Database, version: int) -> None:
        """Begin a new epoch, in which any change is newer than every entry."""
        db.run(
            f"alter table {self.name} alter version type {self.version_type} using {version}, "
            "alter event_id type uuid using null"
        )
        log_order.forget(db, self._table_id)

    def drop(self, db: Database) -> None:
        db.run(f"drop table if exists {self.name}")
        log_order.forget(db, self._table_id)

    def is_empty(self, db: Database) -> bool:
        return not db.value(f"select true from {self.name} limit 1")

    def select_older(self, columns: str) -> str:
        """A query for these columns of the live entries whose version is below $1."""
        return f"select {columns} from {self.name} where version < $1 and image is not null"

    def remove_older(self, db: Database, version: int) -> None:
        db.run(f"delete from {self.name} where version < $1", version)

    def written_by(self, db: Database, event_id: UUID | None, milliseconds: int) -> list[tuple[list[str], bool]]:
        """The key that this change wrote, and whether it is deleted. It is a scan, since there is no index."""
        with db.transaction():
            db.run(f"set local statement_timeout = {milliseconds}")
            select = f"select {self.key_literals}, coalesce(image, 'null') = 'null' from {self.name} l"
            return db.rows(f"{select} where event_id = $1 limit 1", event_id)

    def not_plainly_applied(self, db: Database, page: ChangePage) -> list[tuple[int, int, str, str, str]]:
        """The xid, version, table, Kafka key and id of each change that the ledger or the inbox lacks."""
        casts = enumerate(zip(self.keys, self.key_types, strict=True))
        same_key = " and ".join(f"l.{key} = (parts ->> {place})::{type}" for place, (key, type) in casts)
        return db.rows(
            f"""select xid, s.version, $1, key, id::text
                from (select unnest($2::bigint[]) as xid, unnest($3::bigint[]) as version,
                             string_to_table($4, chr(30)) as key, unnest($5::uuid[]) as id) as s,
                     lateral (select substr(key, length($1) + 2)::json as parts offset 0) as k
                where not exists (select from {self.name} l where {same_key} and l.version >= s.version offset 0)
                   or id is not null and not exists (select from @.inbox where event_id = id offset 0)
                order by s.version""",
            *page,
        )

    def highest(self, db: Database) -> int:
        return int(db.value(f"select coalesce(max(version), 0) from {self.name}"))

    def outlasts(self, db: Database, version: int, millis: int) -> bool:
        """Whether an entry from a log has a version above this one, and yet a source time before this one."""
        found = f"select exists (select from {self.name} where version > $1 and mod(version, {1 << 48}) < $2)"
        return bool(db.value(found, version, millis))

    def key_arrays(self, keys: Sequence[Sequence[str]]) -> list[str]:
        return arrays(keys, len(self.keys))

    def parameters(self, changes: Sequence[Change]) -> list[str]:
        """Images go as one text, split at a character that JSON never holds, which spares escaping their quotes."""
        return [
            *self.key_arrays([change.key for change in changes]),
            array([change.version for change in changes]),
            array([change.event_id for change in changes]),
            b"\x1e".join([change.raw for change in changes]).decode(),
        ]

    def restamp(self, parameters: list[str], changes: Sequence[Change]) -> None:
        """Bring `parameters` up to date with the changes' versions."""
        parameters[len(self.keys)] = array([change.version for change in changes])

    def _stamps(self) -> str:
        width = len(self.keys)
        version, event_id = f"${width + 1}::{self.version_type}[]", f"${width + 2}::uuid[]"
        return f"{self.key_rows}, unnest({version}) as version, unnest({event_id}) as event_id"

    def _incoming(self) -> str:
        images = f"string_to_array(${len(self.keys) + 3}::text, chr(30), 'null')"  # string_to_table spills to disk
        return f"select {self._stamps()}, unnest({images}) as image"

    def insert(self, db: Database, parameters: list[str]) -> None:
        """Faster than `claim`, and fails unless every key is new."""
        db.run(f"insert into {self.name} {self._incoming()}", *parameters)

    def merge(self, db: Database, parameters: list[str], guard: Guard) -> int:
        """Record the changes that pass the guard, and count them. No two may have the same key text."""
        keys, incoming = ", ".join(self.keys), self._incoming()
        respell = "".join(f"{key} = s.{key}, " for key in self.keys if self.loose)
        if self.loose:
            incoming = f"select distinct on ({keys}) * from ({incoming}) as s order by {keys}, version desc"
        return db.run(
            f"""merge into {self.name} l using ({incoming}) as s on {self.same_key}
                when matched and ({guard.value}) then
                    update set {respell}version = s.version, event_id = s.event_id, image = s.image
                when not matched then insert values (s.*)""",
            *parameters,
        ).rowcount

    def claim(self, db: Database, changes: list[Change], parameters: list[str], guard: Guard) -> list[Change]:
        """`merge`, and return the changes that passed."""
        written, width, stamps = self.merge(db, parameters, guard), len(self.keys), self._stamps()
        if written in (0, len(changes)):
            return changes if written else []
        places = db.value(
            f"""select json_agg(place)
                from (select {stamps}, generate_series(0, cardinality(${width + 2}::uuid[]) - 1) as place) as s
                join {self.name} l on {self.same_key}
                where l.version = s.version and l.event_id is not distinct from s.event_id and age(l.xmin) <= 0""",
            *parameters[:-1],
        )
        return [changes[place] for place in places]

    def _lookup(self, columns: str) -> str:
        """For each key in the parameters, in their order, these columns of its entry, or NULLs."""
        places = "generate_series(1, cardinality($1::text[])) as place"
        entry = f"select * from {self.name} l where {self.same_key} limit 1"
        return (
            f"select {columns} from (select {self.key_rows}, {places}) s left join lateral ({entry}) l on true "
            "order by place"
        )

    def versions(self, db: Database, keys: Sequence[Sequence[str]]) -> list[int | None]:
        return list(db.value(f"select array_to_json(array({self._lookup('l.version')}))", *self.key_arrays(keys)))

    def entries(self, db: Database, keys: Sequence[Sequence[str]], *, images: bool = True) -> list[Entry]:
        columns = f"to_json(l.version), l.event_id, {'l.image' if images else 'null'}"
        found = db.rows(self._lookup(columns), *self.key_arrays(keys))
        return _with_json(db, found) if images else found

    def spellings(self, db: Database, keys: Sequence[Sequence[str]]) -> list[Spelling]:
        literals = f"array[{', '.join(f'concat(s.{key})' for key in self.keys)}]"
        columns = f"""dense_rank() over (order by {", ".join(f"s.{key}" for key in self.keys)}), {literals}::text,
                      {self.key_literals}::text, to_json(l.version), l.image is not null"""
        return list(map(Spelling._make, db.rows(self._lookup(columns), *self.key_arrays(keys))))

    def give_way(self, db: Database, keys: Sequence[Sequence[str]]) -> None:
        """Let any change at the same position in a log replace these keys' entries."""
        db.run(
            f"""update {self.name} l set version = version - mod(version, {log_version(1, 0, 0)}), event_id = null
                from (select {self.key_rows}) s where {self.same_key}""",
            *self.key_arrays(keys),
        )

    def put_back(self, db: Database, key: Sequence[str], version: int | None) -> None:
        """After a repair that the replica refused, so that a dead letter of this key can still be replayed."""
        if version is None:
            self.remove(db, [key])
            return
        stamp = f"version = ${len(self.keys) + 1}::text::{self.version_type}, event_id = null"
        update = f"update {self.name} l set {stamp} from (select {self.key_rows}) s where {self.same_key}"
        db.run(update, *self.key_arrays([key]), str(version))

    def remove(self, db: Database, keys: Sequence[Sequence[str]]) -> None:
        db.run(
            f"delete from {self.name} l using (select {self.key_rows}) s where {self.same_key}", *self.key_arrays(keys)
        )

    def page(self, db: Database, table: str, after: Sequence[str] | None, rows: int, size: int) -> list[Change]:
        """The next entries in key order: at most `rows`, and no more than one past `size` bytes."""
        keys = ", ".join(self.keys)
        bounds = ", ".join(f"${number}::text::{type}" for number, type in enumerate(self.key_types, 1))
        found = db.rows(
            f"""select {self.key_literals}, to_json(version), event_id, image
                from (select *, sum(octet_length(image)) over (order by {keys} rows between unbounded preceding
                  and 1 preceding)
                                as earlier
                      from (select * from {self.name} {f"where ({keys}) > ({bounds})" if after else ""}
                            order by {keys} limit {rows}) as next) l
                where coalesce(earlier, 0) < {size} order by {keys}""",
            *(after or ()),
        )
        return [
            Change(
                1, "change", table, tuple(key), version, event_id, msgspec.Raw(image.encode()) if image else NO_IMAGE
            )
            for key, version, event_id, image in _with_json(db, found)
        ]


def _with_json(db: Database, rows: list[Any]) -> list[Any]:
    """Each row ends with an image."""
    return [(*row[:-1], image) for row, image in zip(rows, layouts.as_json(db, [row[-1] for row in rows]), strict=True)]
