"""The column lists of packs. Each is a row type in the target, by which PostgreSQL splits a row literal.

The ledger keeps such a literal as it came, behind the name of its layout: 5d41402a(7,"a b").
"""

import functools
import hashlib
from collections.abc import Sequence

from tieout.model.packs import images_of
from tieout.pg.db import Database, quote

_DIGITS = 8


@functools.lru_cache(maxsize=4096)
def name_of(columns: tuple[str, ...]) -> str:
    return hashlib.sha256("\0".join(columns).encode()).hexdigest()[:_DIGITS]


def row_type(columns: Sequence[str]) -> str:
    return f"@.row_{name_of(tuple(columns))}"


def _columns(db: Database, name: str) -> list[str]:
    select = "select attname::text from pg_attribute where attrelid = to_regclass($1) and attnum > 0 order by attnum"
    return db.column(select, quote(db.schema, f"row_{name}"))


def add(db: Database, columns: Sequence[str]) -> bool:
    """Returns whether it can be used. It cannot if other columns have its name, or the target cuts a name short."""
    name = name_of(tuple(columns))
    db.run("select pg_advisory_xact_lock(hashtextextended($1, 0))", f"{db.schema} layouts")
    if not _columns(db, name):
        db.run(f"create type {row_type(columns)} as ({', '.join(f'{quote(column)} text' for column in columns)})")
    return _columns(db, name) == list(columns)


def as_json(db: Database, stored: Sequence[str | None]) -> list[str | None]:
    """The ledger's images, each as a JSON object by column."""
    columns = functools.cache(functools.partial(_columns, db))
    return [
        bytes(next(images_of(columns(image[:_DIGITS]), [image[_DIGITS:]]))).decode()
        if image and image.endswith(")")
        else image
        for image in stored
    ]
