"""What a ledger needs beside it to order changes from a log that reach it through several partitions."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct

from tieout.model.messages import Change
from tieout.pg.arrays import array
from tieout.pg.db import Database


class Span(Struct):
    """What one partition has brought of one binlog."""

    partition: int
    epoch: int
    since: int  # its first offset
    until: int  # its last offset
    servers: list[int]
    lowest: int  # position
    highest: int
    sent: int  # when the connector sent the highest, in milliseconds
    latest: int  # source time, in milliseconds
    latest_from: int  # the position at which that time was reached


def spans(db: Database, table_id: int) -> list[Span]:
    rows = db.column("select span from @.binlogs where table_id = $1 order by epoch", table_id)
    return msgspec.convert(rows, list[Span])


def save_spans(db: Database, table_id: int, changed: Iterable[Span]) -> None:
    db.run(
        """insert into @.binlogs select $1, (span ->> 'partition')::int, (span ->> 'epoch')::bigint, span
           from json_array_elements($2::json) as span
           on conflict (table_id, partition, epoch) do update set span = excluded.span""",
        table_id,
        msgspec.json.encode(list(changed)).decode(),
    )


def take_moves(db: Database, table_id: int, positions: Sequence[int]) -> dict[int, bytes | None]:
    """Remove and return what has been left at these positions. The caller has the table to itself."""
    taken = db.rows(
        "delete from @.moves where table_id = $1 and position = any ($2::numeric[]) returning position, image",
        table_id,
        array(positions),
    )
    return {int(position): image and image.encode() for position, image in taken}


def leave_moves(db: Database, table_id: int, moves: Mapping[int, bytes | None]) -> None:
    db.run(
        "insert into @.moves select $1, unnest($2::numeric[]), unnest($3::text[])",
        table_id,
        array(list(moves)),
        array([image and image.decode() for image in moves.values()]),
    )


def take_rivals(db: Database, table_id: int, table: str) -> list[Change]:
    """Remove and return all of a table's. The caller has the table to itself."""
    taken = db.rows("delete from @.rivals where table_id = $1 returning key, version, event_id, image", table_id)
    return [
        Change(1, "change", table, tuple(key), int(version), event_id, msgspec.Raw(image.encode()))
        for key, version, event_id, image in taken
    ]


def leave_rivals(db: Database, table_id: int, rivals: Iterable[Change]) -> None:
    for rival in rivals:
        db.run(
            "insert into @.rivals values ($1, $2::text[], $3, $4, $5)",
            *(table_id, array(rival.key), rival.version, rival.event_id, bytes(rival.raw).decode()),
        )


def forget(db: Database, table_id: int) -> None:
    for table in ("binlogs", "moves", "rivals"):
        db.run(f"delete from @.{table} where table_id = $1", table_id)
