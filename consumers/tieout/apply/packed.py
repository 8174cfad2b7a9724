"""Turns a table's packs into statement parameters, without looking into their rows."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tieout.apply.projection import Rows
from tieout.model.messages import Pack
from tieout.model.packs import SEPARATOR, event_ids
from tieout.pg.arrays import array
from tieout.store import layouts
from tieout.store.registry import Replica


class Packed:
    """The last change of each key, ready for the ledger and for the replica. A key that is not whole raises."""

    def __init__(self, replica: Replica, packs: Sequence[Pack]) -> None:
        packs = sorted(packs, key=attrgetter("version"))
        latest: dict[Any, tuple[int, str, str | None]] = {}
        for pack in packs:
            latest.update(zip(pack.keys, zip(itertools.count(pack.version), event_ids(pack), pack.rows), strict=True))
        if set(map(len, latest)) != {len(replica.key_types)}:
            raise ValueError("A change has no whole key")
        self.revision, self.lowest = replica.revision, packs[0].version
        self.offered, self.keys = sum(len(pack.rows) for pack in packs), len(latest)
        versions, ids, literals = zip(*latest.values(), strict=True)
        layout, ledger = layouts.name_of(packs[0].columns), replica.ledger
        images = SEPARATOR.join([layout + literal if literal else "null" for literal in literals])
        self.claim = [*ledger.key_arrays(list(latest)), array(versions), array(ids), images]
        gone = [key for key, literal in zip(latest, literals, strict=True) if not literal]
        text = SEPARATOR.join(filter(None, literals))
        live = {tuple(replica.spec.mapping): [text]} if text else {}
        self.rows = Rows(ledger.key_arrays(gone) if gone else None, live, packed=True)
