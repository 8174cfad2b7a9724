"""The Debezium configuration of one pipeline: connectors/source.json, which is written for a pipeline named erp."""

import json
import re
from collections.abc import Mapping
from importlib import resources

from tieout.config import Config, is_secret
from tieout.errors import ConfigError, TieoutError
from tieout.kafka.connect import Connect

# The routing and the safety settings are ours. Setting one to the value that it has anyway is allowed.
_OURS = re.compile(
    r"connector\.class|tasks\.max|plugin\.name|topic\.prefix|slot\.(name|drop)|publication\.|snapshot\.mode|transforms"
    r"|predicates|(key|value|header)\.converter|(table|schema|column)\.|skipped\.operations|lsn\.flush\.mode"
    r"|offset\.mismatch\.strategy|errors\.tolerance|event\.\w+\.failure|heartbeat\.action|database\.initial"
    r"|producer\.override\.(acks|enable\.idempotence|partitioner|max\.request\.size|max\.in\.flight)"
)
SOURCE_ID = "tieout.source.id"  # Connect keeps settings that it does not know
_FROM_DSN = {
    "host": "hostname",
    "port": "port",
    "dbname": "dbname",
    "user": "user",
    "password": "password",
    "sslmode": "sslmode",
}


def connect_of(config: Config, *, patient: bool = True) -> Connect:
    if config.connect is None:
        raise ConfigError('This needs Kafka Connect. Add [connect] with url = "http://host:8083".')
    return Connect(config.connect.url, config.connector, patient=patient)


def settings(config: Config, login: Mapping[str, str]) -> dict[str, str]:
    """`login` is how we reach the source, in libpq's words. The connector does the same unless told otherwise."""
    template = resources.files("tieout_connectors").joinpath("source.json").read_text(encoding="utf-8")
    names = {"tieout_capture_erp": config.capture_schema, "tieout_erp": config.slot, '"erp.': f'"{config.name}.'}
    ours: dict[str, str] = json.loads(re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], template))
    ours |= {f"database.{name}": login[key] for key, name in _FROM_DSN.items() if key in login}
    for name, value in (config.connect.config if config.connect else {}).items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if (_OURS.match(name) and text != ours.get(name)) or (name, text) == ("heartbeat.interval.ms", "0"):
            raise ConfigError(f'"{name}" in [connect.config] could lose or reorder changes. Remove it.')
        ours[name] = text
    if ours["database.hostname"].startswith(("/", "@")):
        raise ConfigError('Debezium cannot use a Unix socket. Set "database.hostname" in [connect.config].')
    return ours


def masked(values: Mapping[str, str]) -> dict[str, str]:
    """Fit to be shown. A reference to one of Connect's config providers is no secret."""
    return {name: "***" if is_secret(name) and not value.startswith("${") else value for name, value in values.items()}


def require_alive(config: Config) -> None:
    """Raise if the connector is in a state that no waiting will change."""
    status = connect_of(config, patient=False).status()
    if status.state in ("MISSING", "FAILED", "STOPPED", "PAUSED"):
        said = f" Connect says: {status.error}." if status.error else ""
        raise TieoutError(f"The connector {config.connector} is {status.state}.{said} Start it with: tieout setup")
