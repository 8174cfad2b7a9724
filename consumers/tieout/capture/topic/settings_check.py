"""Checks the settings of other people's connectors, whose topics we read, for losses that no message would show."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from tieout.config import Config
from tieout.kafka.connect import Connect
from tieout.model.errors import ConfigError

_DATABASE = re.compile(r"io\.debezium\.connector\.(\w+)\.")
_BINLOG = ("mysql", "mariadb")
_PLACEHOLDER = "__debezium_unavailable_value"


class Rule(NamedTuple):
    setting: str
    default: str
    good: tuple[str, ...]  # the first is the one to advise, and "" stands for leaving it out
    harm: str
    databases: tuple[str, ...] = ()  # all, if none is named


_DELIVERY = (
    Rule("errors.tolerance", "none", ("none",), "drops the records that it cannot convert or send"),
    Rule("event.processing.failure.handling.mode", "fail", ("fail",), "skips the changes that it cannot process"),
    Rule("event.converting.failure.handling.mode", "warn", ("fail",), "sends NULL for a value that it cannot convert"),
    Rule("event.deserialization.failure.handling.mode", "fail", ("fail",), "skips what it cannot read", _BINLOG),
    Rule("inconsistent.schema.handling.mode", "fail", ("fail",), "skips changes to tables it does not know", _BINLOG),
    Rule("gtid.source.includes", "", ("",), "skips other servers' transactions", _BINLOG),
    Rule("gtid.source.excludes", "", ("",), "skips those servers' transactions", _BINLOG),
    Rule("slot.drop.on.stop", "false", ("false",), "misses all that is written while it is stopped", ("postgresql",)),
    Rule(
        "offset.mismatch.strategy",
        "no_validation",
        ("no_validation", "trust_offset"),
        "hides the gap that a lost slot leaves",
        ("postgresql",),
    ),
    Rule("data.query.mode", "direct", ("direct",), "reorders the changes of a transaction", ("sqlserver",)),
    Rule("log.mining.transaction.retention.ms", "0", ("0",), "drops long transactions", ("oracle",)),
    Rule("log.mining.buffer.transaction.events.threshold", "0", ("0",), "drops large transactions", ("oracle",)),
    Rule("producer.override.acks", "all", ("all", "-1"), "loses records when a broker fails"),
    Rule(
        "producer.override.max.in.flight.requests.per.connection",
        "1",
        ("1",),
        "can reorder records, or stall for good on a new topic",
    ),
    Rule("producer.override.partitioner.class", "", ("",), "may spread a key over several partitions"),
    Rule("producer.override.partitioner.ignore.keys", "false", ("false",), "spreads a key over several partitions"),
)
_ROWS = (
    Rule("skipped.operations", "t", ("none",), "leaves out those operations", ("postgresql", *_BINLOG, "oracle")),
    Rule("skipped.operations", "t", ("none", "t"), "leaves out those operations", ("sqlserver",)),
    Rule("unavailable.value.placeholder", _PLACEHOLDER, (_PLACEHOLDER,), "would overwrite large values with that text"),
    Rule("decimal.handling.mode", "precise", ("string", "precise"), "rounds decimals"),
    Rule("include.unknown.datatypes", "false", ("true",), "leaves out columns of unusual types", ("postgresql",)),
    Rule("bigint.unsigned.handling.mode", "long", ("precise",), "lets large numbers wrap round", _BINLOG),
    Rule("enable.time.adjuster", "true", ("false",), "turns the year 50 into 2050", _BINLOG),
    Rule("lob.enabled", "false", ("true",), "leaves out LOB columns", ("oracle",)),
    Rule(
        "time.precision.mode",
        "adaptive",
        ("isostring", "structured"),
        "cuts or overflows some timestamps",
        ("sqlserver", "oracle"),
    ),
)
# A setting, or the start of its name; the values that do harm, as a pattern; and the harm.
_HARMFUL = (
    ("snapshot.mode", "always|when_needed", "takes a new snapshot in place of a gap, and so misses deletes"),
    ("snapshot.mode", "initial_only", "sends no changes after its snapshot"),
    ("snapshot.isolation.mode", "read_uncommitted", "sends rows that may never be committed"),
    ("time.precision.mode", "connect", "cuts times to milliseconds"),
    ("column.truncate.to.", ".+", "cuts those columns short"),
)
# For each converter, the setting that keeps a NULL from arriving as its column's default.
_NULLS = {
    "org.apache.kafka.connect.json.JsonConverter": ("replace.null.with.default", "true", "false"),
    "io.confluent.connect.avro.AvroConverter": ("ignore.default.for.nullables", "false", "true"),
}


def losses(settings: Mapping[str, str], *, rows: bool) -> Iterator[str]:
    """What a connector with these settings loses. Without `rows`, its topic has an outbox's events."""
    database = found[1] if (found := _DATABASE.match(settings.get("connector.class", ""))) else None
    rules = [*_DELIVERY, *_ROWS] if rows else [*_DELIVERY]
    if not rows:
        expands = [name for name in settings if name.endswith(".table.expand.json.payload")]
        rules += [Rule(name, "false", ("false",), "drops a payload's nulls and rounds its numbers") for name in expands]
    elif (converter := settings.get("value.converter")) in _NULLS:
        name, default, good = _NULLS[converter]
        rules.append(Rule(f"value.converter.{name}", default, (good,), "sends a column's default in place of NULL"))
    elif converter is None:
        name, _, good = _NULLS[json := next(iter(_NULLS))]
        yield (
            "uses its worker's converter, whose settings cannot be read, and which by default sends a column's default "
            f'in place of NULL. Name it on the connector, as with "value.converter": "{json}" and '
            f'"value.converter.{name}": "{good}".'
        )
    for rule in rules:
        value = settings.get(rule.setting, rule.default).strip()
        applies = database in rule.databases if rule.databases else database or rule.setting in settings
        if applies and value.lower() not in rule.good and not value.startswith("${"):
            has = f'has "{rule.setting}": "{value}"' + " by default" * (rule.setting not in settings)
            yield f"{has}, so it {rule.harm}. " + (f'Set that to "{rule.good[0]}".' if rule.good[0] else "Remove that.")
    for start, values, harm in _HARMFUL if rows else ():
        for name, value in settings.items():
            if (name == start or (start[-1] == "." and name.startswith(start))) and re.fullmatch(values, value.lower()):
                yield f'has "{name}": "{value}", so it {harm}. Remove that.'


class _Cluster(Connect):
    def connectors(self) -> dict[str, dict[str, str]]:
        found = self._call("GET", "/connectors?expand=info") or {}
        return {name: one["info"]["config"] for name, one in found.items() if one["info"].get("type") != "sink"}

    def topics(self, connector: str) -> list[str]:
        try:
            found = self._call("GET", f"/connectors/{quote(connector, safe='')}/topics") or {}
        except ConfigError:  # the worker has topic.tracking.enable=false
            return []
        return list(found.get(connector, {}).get("topics", ()))


def problems(config: Config) -> Iterator[str]:
    """What is wrong with the connectors that write this pipeline's foreign topics, where there is a Connect to ask."""
    url = config.topics.connect or (config.connect and config.connect.url)
    if not (url and config.foreign_topics):
        return
    cluster = _Cluster(url, "")
    connectors = cluster.connectors()
    written: dict[str, list[str]] = {}
    said: set[tuple[str, bool]] = set()
    for topic in config.foreign_topics:
        writers = [name for name, settings in connectors.items() if _is_named_for(topic, settings)]
        if not writers:  # a transform has renamed it. Connect notes the topics that each connector has written to
            written = written or {name: cluster.topics(name) for name in connectors}
            writers = [name for name, topics in written.items() if topic in topics]
        if not writers and config.topics.connect:
            yield f"No connector at `connect` in [topics] has written to {topic}. Check that address, or start it."
        for name in writers:
            if (checked := (name, topic not in config.outbox_topics)) not in said:
                said.add(checked)
                for loss in losses(connectors[name], rows=checked[1]):
                    yield f"The connector {name}, which writes {topic}, {loss}"


def _is_named_for(topic: str, settings: Mapping[str, str]) -> bool:
    prefix = settings.get("topic.prefix")
    return bool(prefix) and topic.startswith(f"{prefix}{settings.get('topic.delimiter', '.')}")
