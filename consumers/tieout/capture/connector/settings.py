"""The Debezium configuration of one pipeline: connectors/source.json, which is written for a pipeline named erp."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources

from tieout.config import Config, is_secret
from tieout.kafka.connect import Connect, Status
from tieout.model.errors import ConfigError
from tieout.model.settings import Settings
from tieout.model.tables import Shape

# The routing and the safety settings are ours. Setting one to the value that it has anyway is allowed.
_OURS = re.compile(
    # What is read, and where it goes.
    r"connector\.class|tasks\.max|plugin\.name|topic\.(?!creation\.)|slot\.(name|drop|stream|seek)|publication\."
    r"|publish\.|snapshot\.mode|transforms|predicates|(table|schema|column)\.|skip(ped)?\.|message\."
    r"|provide\.transaction|heartbeat\.action|database\.initial|signal\.data\."
    # How values are written.
    r"|(key|value|header)\.converter|converters|post\.processors|\w+\.handling\.mode|time\.precision|money\."
    r"|include\.unknown|datatype\.|unavailable\.value|field\.name\.|sourceinfo\."
    # What a failure or a restart does, and what alters the source's tables.
    r"|lsn\.flush\.mode|flush\.lsn|offset\.mismatch\.strategy|errors\.tolerance|event\.\w+\.failure|replica\.identity"
    r"|producer\.override\.(acks|enable\.idempotence|partitioner|max\.request\.size|max\.in\.flight|retries"
    r"|delivery\.timeout|interceptor|(key|value)\.serializer)"
)
# What the second connector takes over from the first. Two of these let the source shut down, which waits until each
# reader of its log has confirmed all of it or has gone. A connector that reads on leaves at its next heartbeat, which
# fails. One that is stuck, as when Kafka is down, must be timed out by the source (`driver.options`). So Debezium's
# keep-alive thread, which would answer for it, is put to sleep (`status.update`). The timeout is longer than Connect's
# default offset.flush.interval.ms, because each flush answers too, and so a slow connector is not cut off.
_SHARED = (
    *("slot.", "message.", "retriable.", "max.queue.", "offset.", "driver.options", "status.update."),
    *("transforms.markers.", "transforms.heartbeats.", "predicates.isMarker.", "predicates.isHeartbeat."),
)
_COMMITS = ("provide.transaction.", "predicates.isCommit", "transforms.commit")
# We note a connector's source in this setting. Connect keeps those that it does not know.
SOURCE_ID = "tieout.source.id"
_FROM_DSN = {
    "host": "hostname",
    "port": "port",
    "dbname": "dbname",
    "user": "user",
    "password": "password",
    "sslmode": "sslmode",
    "sslrootcert": "sslrootcert",
}


# The second connector reads the tables' own rows, which nothing bounds, so it gets more.
LARGEST_RECORD = {False: 1_000_000, True: 16_000_000}


def connect_of(config: Config, *, patient: bool = True, wal: bool = False) -> Connect:
    if config.connect is None:
        raise ConfigError('This needs Kafka Connect. Add [connect] with url = "http://host:8083".')
    return Connect(config.connect.url, config.connector + ".wal" * wal, patient=patient)


def connects_of(config: Config, *, patient: bool = True) -> list[Connect]:
    return [
        connect_of(config, patient=patient, wal=wal) for wal in (False, True)[: config.has_connector + config.has_wal]
    ]


def _template(config: Config, file: str) -> dict[str, str]:
    text = resources.files("tieout_connectors").joinpath(file).read_text(encoding="utf-8")
    names = {"tieout_capture_erp": config.capture_schema, "tieout_erp": config.slot, '"erp.': f'"{config.name}.'}
    return dict(json.loads(re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], text)))


def _first_template(config: Config) -> dict[str, str]:
    """The `commit` transforms drop each transaction's BEGIN, which has no count, and make its END a commit record.

    Where nothing is applied in commit order, that would only cost time.
    """
    ours = _template(config, "source.json")
    if config.keeps_order:
        return ours
    lists = {name: re.sub(r"(isCommit|commit)\w*,", "", ours[name]) for name in ("predicates", "transforms")}
    return {name: value for name, value in ours.items() if not name.startswith(_COMMITS)} | lists


def _wal_template(config: Config, tables: Sequence[tuple[Settings, Shape]]) -> dict[str, str]:
    """postgres.json, streaming from our own slot, with the first connector's way of passing markers on."""

    def pattern(*names: str) -> str:
        return "[.]".join(re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", name) for name in names)

    first, markers = _template(config, "source.json"), pattern(config.capture_schema, "wal_markers")
    stand_aside = f"select {config.capture_schema}.stand_aside('{config.slot}')"
    ours = {
        name: value
        for name, value in _template(config, "postgres.json").items()
        if not name.startswith("topic.creation.")
    }
    columns = [
        f"{pattern(shape.schema, shape.name)}[.]({'|'.join(map(pattern, shape.names)) if table.exclude else '.*'})"
        for table, shape in tables
    ]
    return (
        ours
        | {name: value for name, value in first.items() if name.startswith(_SHARED)}
        | {
            "database.initial.statements": f"{stand_aside}; select {config.capture_schema}.require_slot('__wal')",
            "heartbeat.action.query": stand_aside,
            "topic.prefix": f"{config.name}.wal",
            "slot.name": config.wal_slot,
            "publication.name": config.wal_slot,
            "snapshot.mode": "no_data",
            "tombstones.on.delete": "false",
            "table.include.list": ",".join([markers, *(pattern(shape.schema, shape.name) for _, shape in tables)]),
            "column.include.list": ",".join([f"{markers}[.].*", *columns]),
            "producer.override.max.request.size": str(LARGEST_RECORD[True]),
            "transforms": "markers,heartbeats",
            "predicates": "isMarker,isHeartbeat",
            "predicates.isMarker.pattern": f".*[.]{markers}",
        }
    )


def settings(
    config: Config, login: Mapping[str, str], wal: Sequence[tuple[Settings, Shape]] | None = None
) -> dict[str, str]:
    """`login` is how we reach the source, in libpq's words. The connector does the same unless told otherwise."""
    ours = _first_template(config) if wal is None else _wal_template(config, wal)
    ours |= {f"database.{name}": login[key] for key, name in _FROM_DSN.items() if key in login}
    for name, value in (config.connect.config if config.connect else {}).items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if (_OURS.match(name) and text != ours.get(name)) or (name, text) == ("heartbeat.interval.ms", "0"):
            raise ConfigError(f'"{name}" in [connect.config] could lose or reorder changes. Remove it.')
        if wal is None or not name.startswith("heartbeat."):
            ours[name] = text
    if ours["database.hostname"].startswith(("/", "@")):
        raise ConfigError('Debezium cannot use a Unix socket. Set "database.hostname" in [connect.config].')
    return ours


def masked(values: Mapping[str, str]) -> dict[str, str]:
    """Fit to be shown. A reference to one of Connect's config providers is no secret."""
    return {name: "***" if is_secret(name) and not value.startswith("${") else value for name, value in values.items()}


def trouble(connect: Connect, status: Status) -> str:
    said = f" Connect says: {status.error}." if status.error else ""
    remedy = (
        "Skip that row and repair it with: tieout heal"
        if "RecordTooLarge" in said and connect.name.endswith(".wal")
        else "Start it with: tieout setup"
    )
    return f"The connector {connect.name} is {status.state}.{said} {remedy}"
