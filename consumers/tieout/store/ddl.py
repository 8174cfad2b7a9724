"""Installs and removes what outbox_sql/ puts in the source."""

import hashlib

import psycopg

from tieout.config import Config
from tieout.model.errors import TieoutError
from tieout.model.retry import on_lock_timeout
from tieout.model.settings import Settings
from tieout.model.tables import Shape
from tieout.pg import catalog, dumps, scripts
from tieout.pg.arrays import array, arrays
from tieout.pg.db import Database, literal, quote
from tieout.store.installation import kept_and_own

FORMAT = 3
_LOCK_PATIENCE = 60
_GEXEC = " \\gexec\n"  # has psql run the statement that a query returns


def script(config: Config, file: str, **variables: str) -> str:
    schemas = {"schema": config.capture_schema, "trigger_schema": config.trigger_schema}
    return scripts.render("tieout_outbox_sql", file, slot=config.slot, wal_slot=config.wal_slot, **schemas, **variables)


class Locked(TieoutError):
    """Another transaction has kept a lock for as long as we would wait."""


def run_ddl(db: Database, statements: str, patience: int = _LOCK_PATIENCE) -> None:
    """Run DDL in one transaction. Its own short lock_timeout protects the source's writers; we try again."""

    def attempt() -> None:
        with db.transaction():
            db.run("select pg_advisory_xact_lock(hashtextextended('tieout install', 0))")
            db.conn.execute(statements.encode())

    try:
        on_lock_timeout(patience)(attempt)
    except psycopg.errors.LockNotAvailable:
        raise Locked(
            f"For {patience} s another transaction has held a lock that this needs in the {db.side}. "
            "Find it in pg_stat_activity, and run this again when it has ended."
        ) from None


def installed_format(db: Database, part: str) -> int | None:
    if not db.value("select to_regclass('tieout.versions')"):
        return None
    found: int | None = db.value("select version from tieout.versions where part = $1", part)
    scripts.check_version(db.side, found, FORMAT)
    return found


def install_script(config: Config, *, outbox: bool = True) -> str:
    filtered = array(config.source.filtered_publications if config.source else ())
    files = ["check_publications.sql", *["outbox.sql"] * outbox, "changelog.sql"]
    return "".join(script(config, file, filtered=filtered) for file in files)


def slot_script(config: Config, *, wal: bool) -> str:
    """The second connector's slot is no pipeline, and is not owed the outbox's events."""
    if not wal:
        return script(config, "slot.sql").split(_GEXEC, config.relays)[-1]
    return scripts.render("tieout_outbox_sql", "slot.sql", slot=config.wal_slot).partition(_GEXEC)[0] + _GEXEC


def run_each(db: Database, statements: str) -> None:
    """Run `slot_script` as psql would. A slot cannot share a transaction with a write."""
    *queries, rest = statements.split(_GEXEC)
    for query in queries:
        for (statement,) in db.conn.execute(query.encode()).fetchall():
            db.conn.execute(statement.encode())
    db.conn.execute(rest.encode())


def capture_call(config: Config, name: str, settings: Settings, shape: Shape, key: tuple[str, ...]) -> str:
    def names(columns: list[str] | tuple[str, ...]) -> str:
        return f"array[{', '.join(map(literal, columns))}]::text[]"

    kept, own = kept_and_own(settings, shape)
    arguments = [
        literal(catalog.qualified(shape)),
        literal(name),
        names(key),
        "null" if kept is None else names(kept),
        *(() if own is None else (names(own), literal(config.partner.state_schema))),
        *["by_key => true"] * config.by_key,
    ]
    return f"call {quote(config.capture_schema)}.capture_table({', '.join(arguments)});\n"


def row_function(config: Config, name: str) -> str:
    """As capture_table names it."""
    digest = hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()
    return quote(config.trigger_schema, f"capture_{digest[:16]}_row")


def release_call(config: Config, source: str) -> str:
    return f"call {quote(config.capture_schema)}.release_table({literal(quote(*catalog.split(source)))});\n"


def publish_call(config: Config, shapes: list[Shape]) -> str:
    tables = ", ".join(literal(catalog.qualified(shape)) for shape in shapes)
    return f"call {quote(config.capture_schema)}.publish_tables(array[{tables}]::regclass[]);\n"


def set_topics(db: Database, partitions: dict[str, int], *, wal: bool) -> None:
    """Tell one connector's fences where to go."""
    db.run("delete from @.topics where wal = $1 and topic <> all ($2::text[])", wal, array(list(partitions)))
    db.run(
        """insert into @.topics select unnest($1::text[]), unnest($2::int[]), $3
           on conflict (topic) do update set partitions = excluded.partitions""",
        *arrays(list(partitions.items()), 2),
        wal,
    )


def grants(config: Config) -> str:
    emitters = config.source.emitters if config.source else ()
    text = dumps.script() + "".join(script(config, "grant_emitter.sql", role=role) for role in emitters)
    role = str(config.connect.config.get("database.user", "")) if config.connect else ""
    if role and not role.startswith("${"):
        text += script(config, "grant_connector.sql", role=role)
    return text
