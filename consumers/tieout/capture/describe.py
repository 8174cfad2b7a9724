"""The configuration's tables, as the source's catalog or their topics' messages describe them."""

import contextlib
from collections.abc import Mapping, Sequence

import psycopg

from tieout.capture.connector.streams import Stream
from tieout.capture.patterns import expand, matches
from tieout.capture.steps import LeftTable, SourceTable
from tieout.capture.survey import Survey
from tieout.config import Config
from tieout.guards import identity, requirements
from tieout.model.errors import ConfigError, TieoutError
from tieout.model.problems import refuse
from tieout.pg import catalog
from tieout.pg.db import Database, target_of
from tieout.pipeline.direction import Direction
from tieout.store import registry
from tieout.store.registry import Replica


def table_names(config: Config, source: Database) -> list[str]:
    if config.other_source is None:
        return catalog.table_names(source)
    from tieout.capture.sql import alchemy  # it needs an extra

    return alchemy.table_names(config.other_source)


def candidates(config: Config, source: Database) -> list[str]:
    """The tables that a pattern can match."""
    outbox = catalog.split((config.source and config.source.outbox) or "")
    return [name for name in catalog.table_names(source) if catalog.split(name) != outbox]


def from_source(direction: Direction, source: Database, known: Mapping[str, Replica] | None = None) -> Survey:
    """Those that are in a PostgreSQL source. Without `known`, the target is asked what has been set up."""
    config = direction.config
    survey = Survey(config, _ask_target(config, source) if known is None else known)
    names = candidates(config, source)
    for pattern in config.tables:
        if "*" in pattern and not (any(matches(pattern, name) for name in names) or survey.has_matched(pattern)):
            raise ConfigError(f"No table in the source matches {pattern!r}. Check the pattern and its schema.")
    for name, settings in expand(config, names).items():
        if settings.has_own_source:
            continue
        capture = direction.capture_of(settings)
        with survey.sparing(name, settings):
            table = SourceTable(name, settings, capture.locate(source, name, settings))
            if survey.may_leave(name, settings):  # the others' faults are refused later, all in one message
                refuse([*requirements.source_for_reading(source, [table.shape]), *capture.cannot_capture(table)])
                capture.check_table(source, table)
            survey.tables.append(table)
    _require_distinct(f"are one table in the {source.side}", survey.tables, [t.relation.oid for t in survey.tables])
    return _distinct_targets(survey)


def everything(direction: Direction, source: Database | None, target: Database) -> Survey:
    config, known = direction.config, registry.read(target, removed=True) if target.exists() else {}
    survey = from_source(direction, source, known) if source and config.source else Survey(config, known)
    for name, settings in config.tables.items():
        if not (capture := direction.capture_of(settings)).in_postgres(settings):
            with survey.sparing(name, settings, only_needs=target):
                relation = capture.describe(target, name, settings, survey.as_set_up(name))
                survey.tables.append(SourceTable(name, settings, relation))
    return _distinct_targets(survey)


def _ask_target(config: Config, source: Database) -> Mapping[str, Replica]:
    """With no answer, or with a source that looks like the wrong one, no table is known to be set up."""
    with contextlib.suppress(TieoutError, psycopg.Error), target_of(config) as target:
        if not identity.is_replaced(config, source, target) or source.exists():
            return registry.read(target, removed=True)
    return {}


def streams(direction: Direction, source: Database, survey: Survey | None = None) -> list[Stream]:
    """The connectors or the relay that carry these tables, or none. The first carries the outbox too."""
    tables, left = (survey.tables, survey.left) if survey else ([], [])
    return [stream for capture in direction.captures if (stream := capture.stream(source, tables, left))]


def source_calls(direction: Direction, source: Database, survey: Survey) -> dict[str, str]:
    each = (capture.source_calls(source, survey.tables, survey.left) for capture in direction.captures)
    return {text: call for calls in each for text, call in calls.items()}


def _distinct_targets(survey: Survey) -> Survey:
    tables: list[SourceTable | LeftTable] = [*survey.tables, *survey.left]
    _require_distinct("have one replica", tables, [catalog.split(t.settings.target or t.name) for t in tables])
    _require_distinct(
        "read one topic", tables, [getattr(table.settings, "topic", None) or (table.name,) for table in tables]
    )
    return survey


def _require_distinct(clash: str, tables: Sequence[SourceTable | LeftTable], identities: list[object]) -> None:
    seen: dict[object, str] = {}
    for table, one in zip(tables, identities, strict=True):
        if seen.setdefault(one, table.name) != table.name:
            raise ConfigError(f"[tables.{seen[one]}] and [tables.{table.name}] {clash}. Change or remove one.")


def cannot_capture(direction: Direction, tables: list[SourceTable]) -> list[str]:
    return [reason for table in tables for reason in direction.capture_of(table.settings).cannot_capture(table)]
