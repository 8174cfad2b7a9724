"""Writes commands and replies into the outbox, which must be in the database that the handlers write to."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import msgspec

from tieout.model.messages import Route
from tieout.pg.arrays import arrays
from tieout.pg.db import Database


class Outgoing(NamedTuple):
    id: UUID
    kind: str
    receiver: str
    key: str
    type: str
    payload: str
    traceparent: str | None
    route: Route


def add(db: Database, messages: Sequence[Outgoing]) -> None:
    if messages:
        db.run(
            """insert into tieout.outbox (id, kind, aggregatetype, aggregateid, type, payload, traceparent, route)
               select * from unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[],
                                    $8::text[])""",
            *arrays([(*message[:-1], msgspec.json.encode(message.route).decode()) for message in messages], 8),
        )
