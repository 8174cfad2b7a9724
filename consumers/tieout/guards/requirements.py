"""What the source and the target must offer. Each function yields what is wrong, with its remedy."""

from collections.abc import Iterator

from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import catalog
from tieout.pg.db import Database, quote


def role_of(db: Database) -> str:
    return quote(db.conn.info.user)


def _version(db: Database, oldest: int) -> Iterator[str]:
    if (major := db.conn.info.server_version // 10000) < oldest:
        yield f"The {db.side} is PostgreSQL {major}. Upgrade it to {oldest} or later."


def may_create(db: Database) -> Iterator[str]:
    if not db.exists() and not db.value("select has_database_privilege(current_database(), 'create')"):
        grant = f"GRANT CREATE ON DATABASE {quote(db.conn.info.dbname)} TO {role_of(db)}"
        yield f"We may not create our schema in the {db.side}. Have its owner run: {grant}"


def source_for_reading(source: Database, shapes: list[Shape]) -> Iterator[str]:
    yield from _version(source, 14)
    for shape in shapes:
        if shape.origin == "catalog" and not catalog.may(source, shape, "select"):
            grant = (
                f"GRANT USAGE ON SCHEMA {quote(shape.schema)} TO {role_of(source)}; "
                f"GRANT SELECT ON {catalog.qualified(shape)} TO {role_of(source)}"
            )
            yield f"We may not read {shape} in the {source.side}. Have its owner run: {grant}"


def target_itself(target: Database) -> Iterator[str]:
    yield from _version(target, 15)
    if target.value("show transaction_read_only") == "on":
        yield f"The {target.side} is read-only. Point {target.side}.dsn at a primary that takes writes."
    yield from may_create(target)


def replica(target: Database, shape: Shape, settings: Settings) -> Iterator[str]:
    if not all(catalog.may(target, shape, privilege) for privilege in ("select", "insert", "update", "delete")):
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {catalog.qualified(shape)} TO {role_of(target)}"
        yield f"We may not write {shape} in the {target.side}. Have its owner run: {grant}"
    # Our writes turn triggers and foreign keys off. In a two-way table, only the first load does, for its foreign keys.
    in_the_way = shape.has_foreign_keys if settings.owners else shape.has_triggers
    if in_the_way and not target.value("select has_parameter_privilege('session_replication_role', 'set')"):
        yield (
            f"{shape} has foreign keys or triggers, which must not act on copied rows. Drop them, or let us turn them "
            f"off for our own writes: GRANT SET ON PARAMETER session_replication_role TO {role_of(target)}"
        )
