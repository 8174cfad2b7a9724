"""Settings of a database under which tieout would harm it or its other readers. Each function yields what it finds.

A setting can change at any time, so set-up refuses these, and status goes on looking for them.
"""

from collections.abc import Collection, Iterator

from tieout.config import Config
from tieout.pg import slots
from tieout.pg.db import Database, quote


def of_source(config: Config, source: Database) -> Iterator[str]:
    if config.source and config.installs and not config.is_back:  # the way forward has looked at both databases
        yield from _publications(source, config.source.filtered_publications)
    yield from of_streaming(config, source)


def of_target(config: Config, target: Database) -> Iterator[str]:
    if config.target and not config.is_back:
        yield from _publications(target, config.target.filtered_publications)


def of_streaming(config: Config, source: Database) -> Iterator[str]:
    """Why no connector may, or can, read the source's log now."""
    if not config.has_connector:
        return
    if names := slots.standby_names_that_take_us(source):
        yield (
            f"The {source.side} has synchronous_standby_names = '{names}', "
            "which would take the connector for a synchronous "
            "standby and make every commit wait for it, so the connector stays away. Name the real standbys there, "
            "by their application_name, and reload. Then run: tieout setup"
        )
    for slot in slots.absent_standbys(source):
        yield (
            f"The {source.side}'s synchronized_standby_slots names {slot}, which no standby is reading, "
            "and PostgreSQL sends the connector nothing that this slot has not confirmed. "
            "Start that standby, or take it out of the setting."
        )


def _publications(db: Database, filtered: Collection[str]) -> Iterator[str]:
    """PostgreSQL cannot leave a table out of such a publication, and a subscriber stops at one that it lacks."""
    for name in db.column("select pubname::text from pg_publication where puballtables order by 1"):
        if name not in filtered:
            yield (
                f"The {db.side} has the publication {quote(name)} FOR ALL TABLES, which takes in tieout's tables too, "
                "and a subscriber stops at the first change to a table that it lacks. Make it anew FOR TABLE or FOR "
                "TABLES IN SCHEMA. Or, if all its readers skip tables that they do not know, as Debezium does with a "
                f"table.include.list, add filtered_publications = [{quote(name)}] to [{db.side}]."
            )
