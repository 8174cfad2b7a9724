"""Tables that both sides write take two pipelines. The second is the first with the databases swapped."""

import contextlib
import re
from collections.abc import Iterator

from tieout.config import Config, ConnectSection, SourceSection, TargetSection
from tieout.model.errors import TieoutError
from tieout.model.tables import OUTLINE, Buckets, Owners, Settings


def back(config: Config) -> Config | None:
    """A polled side cannot hold our tables. So the way back to one keeps them in the target, and ends in a sink."""
    shared = {name: settings for name, settings in config.tables.items() if settings.owners}
    if not shared or config.is_back or config.target is None:
        return None
    pushes = any(settings.sink for settings in shared.values())
    connect = config.connect and ConnectSection(config.connect.url, config.connect.back)
    schema = config.partner.state_schema
    return Config(
        config.partner.name,
        config.owner,
        source=SourceSection(
            config.target.dsn, relay=connect is None, filtered_publications=config.target.filtered_publications
        ),
        target=TargetSection(config.source.dsn) if config.source and not pushes else config.target,
        kafka=config.kafka,
        connect=connect,
        topics=config.topics,
        dead_letters=config.dead_letters,
        reconcile=config.reconcile,
        keep=config.keep,
        tables={table.target or name: _mirror(name, table, schema) for name, table in shared.items()},
        folder=config.folder,
        loaded_from=config.loaded_from,
        is_back=True,
    )


def both(config: Config) -> list[Config]:
    return [config, *filter(None, [back(config)])]


def _mirror(name: str, table: Settings, schema: str) -> Settings:
    assert table.owners is not None
    rename = table.target_name
    return Settings(
        target=f"{schema}.{OUTLINE}{name}" if table.sink else name,
        key=tuple(map(rename, table.key)),
        columns={origin: copy for copy, origin in table.columns.items()},
        exclude=tuple(map(rename, table.exclude)),
        reconcile=Buckets(
            tolerance=table.reconcile.tolerance, every=table.reconcile.every, repair=table.reconcile.repair
        ),
        owners=Owners(
            "target" if table.makes_rows else "source",
            tuple(map(rename, table.owned("target"))),
            tuple(table.owned("source")),
        ),
        round={rename(field): digits for field, digits in table.digits.items()},
        sink=table.sink,
    )


def reworded(text: str) -> str:
    """What the pipeline of the way back says, for someone who knows only the one in tieout.toml."""
    text = re.sub(r"\btieout (?=dlq|connector|sql|explain|repartition|reconcile [^-])", "tieout --back ", text)
    sides = r"(?<=[Tt]he )(source|target)\b|\b(source|target)(?=\.dsn)"
    return "On the way back: " + re.sub(sides, lambda side: "target" if side[0] == "source" else "source", text)


@contextlib.contextmanager
def from_behind(direction: Config | None = None) -> Iterator[None]:
    try:
        yield
    except TieoutError as error:
        if direction is None or direction.is_back:
            error.args = (reworded(str(error.args[0])),)
        raise
