"""Who writes each table of the target. A table has one pipeline, and none once it has been cut over."""

import msgspec

from tieout.config import Config
from tieout.guards import identity
from tieout.model.errors import ConfigError
from tieout.model.tables import Shape, Table
from tieout.pg import catalog, reactions
from tieout.pg.db import Database, quote
from tieout.pg.row_sql import keys_wanted
from tieout.store import neighbours, registry, state
from tieout.store.neighbours import Claim


def on(target: Database, claims: list[Claim], replica: Shape) -> list[Claim]:
    """Those on this table, on one of its partitions, or on a table of which it is one."""
    if not claims:
        return []
    below, above = reactions.with_partitions("$1::regclass::oid"), "select relid::oid from pg_partition_ancestors($1)"
    oids = target.value(f"select {below} || array({above})", catalog.qualified(replica))
    return [claim for claim in claims if claim.oid in oids]


def refusal(claim: Claim, replica: Shape) -> str:
    if claim.cut_at:
        return (
            f"{replica} was cut over on {claim.cut_at:%Y-%m-%d}, and copying to it would revert its master's edits. "
            f"Take it out of tieout.toml. To give those edits up, run this for the pipeline {claim.pipeline}: "
            f"tieout cutover --undo {claim.table.name}"
        )
    return (
        f"The pipeline {claim.pipeline} writes {claim.table.target} already, and the two would overwrite each other's "
        "rows. Choose another `target`, or give each a `where` on the key alone that leaves out the other's keys."
    )


def loop(config: Config, source: Database, target: Database, table: Table) -> str | None:
    """Why a table may not be written, if another pipeline copies it the opposite way."""
    if (
        not config.source
        or table.source.origin != "catalog"
        or not (others := neighbours.claims_in(source.beside(target.schema)))
    ):
        return None
    for claim in on(source, others, table.source):
        is_partner = claim.schema == config.partner.state_schema and (
            table.settings.owners or claim.table.settings.owners
        )
        opposite = str(claim.table.source) == str(table.target) and not (claim.cut_at or is_partner)
        if opposite and neighbours.source_database(source.beside(claim.schema)) == identity.of(target):
            return (
                f"The pipeline {claim.pipeline} copies {table.target} the opposite way, so this would overwrite its "
                f"source. Check that {source.side}.dsn and {target.side}.dsn are not swapped. If they are right, "
                "cut the table over in that pipeline first, or take it out."
            )
    return None


def take(target: Database, claims: list[Claim], table: Table) -> Table:
    """Refuse a replica that is someone else's. Where the two can share it, each is kept to its own rows from now on."""
    for claim in on(target, claims, table.target):
        if claim.cut_at or not (claim.trusted and _are_apart(target, table, claim.table)):
            raise ConfigError(refusal(claim, table.target))
        state.read(theirs := target.beside(claim.schema))
        if not claim.table.shares_replica:
            other = registry.require(theirs, claim.table.name)
            registry.save(theirs, msgspec.structs.replace(other.spec, shares_replica=True), other)
        table = msgspec.structs.replace(table, shares_replica=True)
    return table


def _are_apart(target: Database, one: Table, other: Table) -> bool:
    """Whether PostgreSQL's planner can prove that no key passes both filters."""
    if not (one.filters_by_key and other.filters_by_key and set(one.target_key) == set(other.target_key)):
        return False
    # Each filter sees the key under its own source's names, and no other column.
    names = {name: f"_{number}" for number, name in enumerate(one.target_key)}
    columns = ", ".join(f"{quote(name)} as {alias}" for name, alias in names.items())
    rows = f"select {columns} from {catalog.qualified(one.target)}"
    for table in (one, other):
        rows = f"select _row.* from ({rows}) as _row, {keys_wanted(table, [names[name] for name in table.target_key])}"
    target.run("set local constraint_exclusion = on")
    (plan,) = target.value(f"explain (format json) {rows}")
    return bool(plan["Plan"].get("One-Time Filter") == "false")
