"""Reads from the source the large values that a change left out, where no earlier image has them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence

import psycopg

from tieout.capture import declared
from tieout.capture.sql import rows as postgres
from tieout.guards import identity
from tieout.model.errors import TieoutError
from tieout.model.messages import Key
from tieout.model.retry import summary
from tieout.model.tables import Table
from tieout.pg.db import Database, reader_of
from tieout.pipeline.direction import Direction

log = logging.getLogger(__name__)

Fetch = Callable[[Sequence[Key]], dict[Key, bytes]]

# A batch is waiting for the answer, and the source's own work must never wait for us.
_BRIEF = {"lock_timeout": "1s", "statement_timeout": "10s"}
_AT_ONCE = 200


def reader(direction: Direction, target: Database, table: Table) -> Fetch | None:
    """None for a table that has no PostgreSQL source to ask."""
    return (
        functools.partial(_images, direction, target, table)
        if direction.config.source and table.is_plain_table
        else None
    )


def _images(direction: Direction, target: Database, table: Table, keys: Sequence[Key]) -> dict[Key, bytes]:
    """The rows that the source has now. A value in them may be newer than the change, and then its own change follows.

    A row that is gone, or that cannot be read just now, is left out. Its change waits, and the others go on.
    """
    found: dict[Key, bytes] = {}
    try:
        with reader_of(direction.config, _BRIEF) as source:
            identity.require_source(direction.config, source, target)
            table = declared.table(direction, source, target, table)
            for start in range(0, len(keys), _AT_ONCE):
                part = keys[start : start + _AT_ONCE]
                with contextlib.closing(postgres.fetch(source, table, [(key, "") for key in part], "''")) as chunks:
                    found |= {part[row.version]: bytes(row.raw) for chunk in chunks for row in chunk}
    except (TieoutError, psycopg.Error) as error:
        log.warning("A large value of %s cannot be read from the source yet: %s", table.name, summary(error))
    return found
