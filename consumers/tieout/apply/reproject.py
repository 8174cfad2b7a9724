"""Writes the ledger's images into a replica again. Each page has the table to itself, and the stream runs between."""

import itertools
import logging
import time
from collections.abc import Iterator

from tieout.apply.applier import Applier
from tieout.apply.transaction import Transaction
from tieout.model.errors import TieoutError
from tieout.model.messages import NO_IMAGE, Change, table_stream
from tieout.store.held import Hold

log = logging.getLogger(__name__)

_ROWS = 5000
_BYTES = 6_000_000
_REPORT_SECONDS = 2


def pages(applier: Applier, name: str, *, only_missing: bool = False) -> Iterator[tuple[int, list[Hold]]]:
    """For each page, how many keys it was to write, and those that failed."""
    page: list[Change] = []
    wanted: list[Change] = []
    after, done, reported = None, 0, time.monotonic()

    def work(tx: Transaction) -> None:
        applier.lock(tx, [name], [name])
        wanted[:] = page[:] = applier.replicas[name].ledger.page(tx.db, name, after, _ROWS, _BYTES)
        if only_missing and page:
            lacks = applier.projections[name].lacks(tx.db, [entry.key for entry in page])
            wanted[:] = [entry for entry in itertools.compress(page, lacks) if entry.raw != NO_IMAGE]
        for entry in wanted:
            entry.partial = True  # whatever columns it had when it was made
        applier.writer(tx, name).reproject(wanted)

    while True:
        tx = applier.transact("repair", work)
        if cause := tx.halts.get(table_stream(name)):
            raise TieoutError(f"The table {name} is halted. {cause}")
        if not page:
            return
        yield len(wanted), tx.holds
        after, done = page[-1].key, done + len(page)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            log.info("Writing %s from the ledger: %s keys", name, f"{done:,}")
