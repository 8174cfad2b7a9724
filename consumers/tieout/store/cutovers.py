"""The tables that have been cut over. They have a schema of their own, which outlasts the pipeline's."""

from collections.abc import Collection

from tieout.pg.arrays import array
from tieout.pg.db import Database, quote


def _beside(target: Database) -> Database:
    return target.beside(target.schema.replace("_state_", "_cutover_", 1))


def keep(target: Database) -> None:
    """Call this before tables leave the registry, or the registry is dropped."""
    if not target.value("select exists (select from @.tables where cut_at is not null)"):
        return
    if not (kept := _beside(target)).exists():
        kept.run(
            f"""create schema {quote(kept.schema)};
                create table @.tables (name text, cut_at timestamptz, spec json not null, primary key (name, cut_at));
                grant usage on schema {quote(kept.schema)} to public;
                grant select on @.tables to public"""
        )
    target.run(
        f"""insert into {quote(kept.schema)}.tables select name, cut_at, spec from @.tables where cut_at is not null
            on conflict do nothing"""
    )


def names(target: Database) -> list[str]:
    kept = _beside(target)
    return kept.column("select distinct name from @.tables") if kept.exists() else []


def forget(target: Database, tables: Collection[str]) -> None:
    if target.exists():  # a table that has left the registry has its cutover there too
        target.run("update @.tables set cut_at = null where removed and name = any ($1::text[])", array(list(tables)))
    if (kept := _beside(target)).exists():
        kept.run("delete from @.tables where name = any ($1::text[])", array(list(tables)))
        if not names(target):
            kept.run(f"drop table @.tables; drop schema {quote(kept.schema)}")
