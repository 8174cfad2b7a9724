"""Refuses a configuration whose parts do not fit together, or that would break a guarantee."""

import re
from urllib.parse import unquote, urlsplit

from tieout.config import Config, is_http, is_secret
from tieout.config.kinds import TopicSettings
from tieout.model.errors import ConfigError, hide
from tieout.model.settings import Settings

# Setting -> (the only values allowed, what any other would do).
_KAFKA_GUARDS = {
    "enable.auto.commit": ({"false"}, "commit offsets before the database has committed"),
    "auto.commit.enable": ({"false"}, "commit offsets before the database has committed"),
    "enable.auto.offset.store": ({"false"}, "commit offsets before the database has committed"),
    "auto.offset.reset": ({"error"}, "skip lost messages in silence"),
    "isolation.level": ({"read_committed"}, "deliver messages from aborted transactions"),
    "acks": ({"all", "-1"}, "lose messages when a broker fails"),
    "request.required.acks": ({"all", "-1"}, "lose messages when a broker fails"),
    "enable.idempotence": ({"true"}, "reorder messages"),
    "partitioner": ({"murmur2_random"}, "send one key to two partitions"),
    "allow.auto.create.topics": ({"false"}, "hide a deleted topic"),
    "enable.partition.eof": ({"false"}, "stop the consumer at the end of each partition"),
    "group.id": (set(), "split the pipeline from its progress; the group is named by `name`"),
}


def hide_secrets(config: Config) -> None:
    sections = [config.kafka or {}, *((config.connect.config, config.connect.back) if config.connect else ())]
    for name, value in (setting for section in sections for setting in section.items()):
        if is_secret(name) and not str(value).startswith("${"):
            hide(str(value))
    for url in config.notify:
        hide(url)
    for secret in config.odata.secrets if config.odata else ():
        hide(secret)
    check_url("connect.url", config.connect.url if config.connect else None, 8083)
    check_url("topics.connect", config.topics.connect, 8083)
    check_url("registry.url", config.registry.url if config.registry else None, 8081)


def check_url(setting: str, url: str | None, usual_port: int) -> None:
    """It hides the password too."""
    if url is not None:
        if not is_http(url):
            raise ConfigError(f"{setting} must look like http://host:{usual_port}.")
        hide(password := urlsplit(url).password)
        hide(unquote(password or ""))


def check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise ConfigError(f"{name!r} cannot name a pipeline. Use up to 40 lower-case letters, digits, - and _.")
    return name


def _check_table(config: Config, name: str, table: Settings) -> None:
    if "*" in name and (
        isinstance(table, TopicSettings) or table.owners or table.has_own_source or config.other_source
    ):
        raise ConfigError(f"{name!r} is a pattern, which this kind of table cannot be. Give each a section of its own.")
    if table.capture == "odata" and config.odata is None:
        raise ConfigError(f'[tables.{name}] is read by OData. Add [odata] with url = "https://...".')
    if table.pushes:
        raise ConfigError(f"[tables.{name}] is written to directly. Remove `sink`, which is for a polled side.")
    if table.owners and any(other.owners and bool(other.sink) != bool(table.sink) for other in config.tables.values()):
        raise ConfigError("Some two-way tables have a `sink` and some have not. Give each kind a pipeline of its own.")
    if table.sink and not config.handlers:
        raise ConfigError(f'[tables.{name}] names a sink. Say where it is, with handlers = "module:app".')


def check(config: Config) -> None:
    for name in (config.name, *config.subscribe):
        check_name(name)
    if config.name in config.subscribe:
        raise ConfigError("A pipeline reads its own events already. Remove its name from subscribe.")
    foreign = bool(config.subscribe or config.foreign_topics)
    from_source = [
        table for table in config.tables.values() if not (isinstance(table, TopicSettings) or table.has_own_source)
    ]
    captured = [table for table in from_source if table.installs]
    elsewhere = foreign or len(config.tables) > len(captured)
    if not (config.source or config.other_source) and (from_source or not elsewhere):
        raise ConfigError('There is nothing to read. Add [source] with dsn = "...", or subscribe = ["..."].')
    if config.target is None and (config.tables or config.handlers or foreign or config.kafka is None):
        raise ConfigError('There is nowhere to write. Add [target] with dsn = "...".')
    shared = any(table.owners for table in config.tables.values())
    if config.kafka is None and (config.installs or foreign or config.handlers or config.has_wal or shared):
        raise ConfigError('Streaming needs Kafka. Add [kafka] with "bootstrap.servers" = "host:9092".')
    if config.kafka is not None and not config.installs and (captured or not elsewhere):
        if config.other_source:
            raise ConfigError('Only PostgreSQL takes our triggers. Give each table capture = "poll", or a `topic`.')
        raise ConfigError(
            'Capture needs Kafka Connect. Add [connect] with url = "http://host:8083", or set relay = true in [source].'
        )
    if config.relays and (config.connect or config.has_wal):
        raise ConfigError('The relay stands in for Debezium. Remove `relay`, or else [connect] and capture = "wal".')
    for name, table in config.tables.items():
        _check_table(config, name, table)
    if config.kafka is not None and "bootstrap.servers" not in config.kafka:
        raise ConfigError('[kafka] lacks "bootstrap.servers" = "host:9092".')
    for name, value in (config.kafka or {}).items():
        allowed, harm = _KAFKA_GUARDS.get(name.removeprefix("topic."), (None, ""))
        if allowed is not None and str(value).lower() not in allowed:
            raise ConfigError(f'"{name}" = {value!r} in [kafka] could {harm}. Remove it.')
