"""Reads a statement to its end before anyone works on its rows.

An open statement holds a lock on its table. An ALTER TABLE would queue behind that lock, and every write behind the
ALTER, for as long as we waited for Kafka or for the target.
"""

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_PAGE_BYTES = 6_000_000


def detached(pages: Iterable[T]) -> Iterator[T]:
    """The same pages, none of them before the last has been read. All but the last wait in a temporary file."""
    pages = iter(pages)
    if (last := next(pages, None)) is None:
        return
    if (following := next(pages, None)) is not None:
        with tempfile.TemporaryFile() as spool:
            count = 0
            for page in itertools.chain([following], pages):
                pickle.dump(last, spool)
                last, count = page, count + 1
            del following
            spool.seek(0)
            for _ in range(count):
                yield pickle.load(spool)
    yield last


def paged(
    rows: Iterable[T], most: int, size_of: Callable[[T], int], most_bytes: int = _PAGE_BYTES
) -> Iterator[list[T]]:
    """Pages of at most so many rows, and of about so many bytes."""
    page: list[T] = []
    size = 0
    for row in rows:
        page.append(row)
        size += size_of(row)
        if len(page) == most or size > most_bytes:
            yield page
            page, size = [], 0
    if page:
        yield page
