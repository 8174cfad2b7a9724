"""`tieout explain`: one row in the source, the changelog, the ledger and the replica."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

import msgspec
import psycopg
from msgspec import Struct

from tieout.capture import declared
from tieout.model.errors import ConfigError
from tieout.model.flaws import spelled
from tieout.model.messages import key_text
from tieout.model.retry import summary
from tieout.ops.recovery import reconciliation
from tieout.pg.arrays import arrays
from tieout.pg.db import reader_of, target_of
from tieout.pipeline.direction import Direction
from tieout.reconcile import sides
from tieout.reconcile.sides import Side
from tieout.store import dead_letters, registry, state

Image = dict[str, str | None]


class Logged(Struct):
    version: int
    event_id: UUID | None
    at: datetime | None
    image: Image | None  # none for a delete


class Explanation(Struct):
    table: str
    key: list[str]
    source: Image | None
    changelog: list[Logged]  # the latest few, newest first
    ledger: Logged | None
    replica: Image | None
    mapping: dict[str, str]
    differing: list[str]  # columns of the replica
    held: list[dead_letters.Line]
    cut_at: datetime | None


def explain(direction: Direction, name: str, key: Sequence[str], *, register: bool = True) -> Explanation:
    config = direction.config
    with reader_of(config) as source, target_of(config) as target:
        if register and not config.kafka:
            reconciliation.register(direction, source, target)
        state.read(target)
        replica = registry.require(target, name)
        table = declared.table(direction, source, target, replica.spec)
        if not table.is_plain_table:
            raise ConfigError(f"Only a PostgreSQL table can be explained. For {name}, use: tieout reconcile {name}")
        if len(key) != len(table.key):
            raise ConfigError(f"The key of {name} is ({', '.join(table.key)}). Give a value for each, in that order.")
        try:
            casts = ", ".join(
                f"concat(${number}::text::{column.base})" for number, column in enumerate(table.key_columns, 1)
            )
            key = list(source.rows(f"select {casts}", *key)[0])
        except psycopg.DataError as error:
            raise ConfigError(f"That is not a key of {name}: {summary(error)}.") from None
        left, right = sides.both(table, source, target, 0)
        ((version, event_id, image),) = replica.ledger.entries(target, [key])
        cells = zip(left.values, left.glimpse([key], 0)[0], right.glimpse([key], 0)[0], strict=False)
        logged = direction.capture_of(table.settings).logged_changes(source, name, key, 5)
        left.present = right.present = "true"
        return Explanation(
            name,
            list(key),
            _row(left, table.source.names, key),
            [Logged(change.version, change.event_id, change.at, change.image) for change in logged],
            None if version is None else Logged(version, event_id, None, msgspec.json.decode(image or "null")),
            _row(right, table.target.names, key),
            table.mapping,
            [column for column, one, other in cells if one != other],
            dead_letters.lines(target, dead_letters.Selection(stream=f"table {name}", key=key_text(key)), 20),
            replica.cut_at,
        )


def _row(side: Side, names: list[str], key: Sequence[str]) -> Image | None:
    select = side.by_keys(f"true, {side.charset.columns(names)}")
    ((found, *values),) = side.charset.literals(side.db, select, arrays([key], len(key)))
    return {name: value and spelled(value) for name, value in zip(names, values, strict=True)} if found else None
