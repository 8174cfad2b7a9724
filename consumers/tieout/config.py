"""Reads and checks tieout.toml."""

import base64
import os
import re
import tomllib
import typing
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct, field

from tieout.errors import ConfigError, hide, nearest
from tieout.registry import shared_registry
from tieout.tables import Settings, Shape, Table, duration, zone

Scalar = str | int | float | bool
Positive = typing.Annotated[int, Meta(ge=1)]

_NO_KEYS = ("folder", "other_source", "is_back")
_LARGEST_FILE = 1_000_000
_SECRET_SETTING = re.compile(r"password|secret|jaas|\.key\.pem|token", re.IGNORECASE)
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


class Source(Struct, frozen=True):
    dsn: str
    emitters: tuple[str, ...] = ()  # roles that may call tieout.emit
    outbox: str | None = None  # an outbox table of the user's, in Debezium's shape
    relay: bool = False  # we publish the outbox and the changelog ourselves, with no Debezium


class Target(Struct, frozen=True):
    dsn: str


class Connect(Struct, frozen=True):
    url: str
    config: dict[str, Scalar] = field(default_factory=dict)
    back: dict[str, Scalar] = field(default_factory=dict)  # for the connector on the target of a two-way table


class Registry(Struct, frozen=True):
    url: str


class OData(Struct, frozen=True):
    """Its secrets stay out of `[tables]`, which is stored in the target."""

    url: str
    user: str | None = None
    password: str | None = None
    token: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    rate: typing.Annotated[float, Meta(ge=0.01)] = 20  # requests a second, of all tables together
    timeout: str = "60s"
    page_size: typing.Annotated[int, Meta(ge=2, le=100_000)] = 2000

    def __post_init__(self) -> None:
        if not duration(self.timeout):
            raise ValueError('`timeout` must be longer than that, such as "60s"')
        if not _is_http(self.url) or "@" in urlsplit(self.url).netloc:
            raise ValueError("`url` must look like https://host/service, with any login in `user` and `password`")
        if (self.user is None) != (self.password is None) or (self.user and self.token):
            raise ValueError("give `user` and `password`, or else `token`")
        for name, value in {**self.headers, "token": self.token or "none"}.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)):
                raise ValueError(f"{name!r} cannot be sent as a header. Use one line of ASCII, with no space around it")

    @property
    def authorization(self) -> str | None:
        if self.user is None:
            return self.token and f"Bearer {self.token}"
        return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()

    @property
    def secrets(self) -> list[str]:
        """A header or a query parameter is one if its name says so, or if it is long enough to be a key."""
        extras = [*self.headers.items(), *parse_qsl(urlsplit(self.url).query)]
        named = re.compile(r"auth|key|cookie|sig", re.IGNORECASE).search
        values = [value for name, value in extras if is_secret(name) or named(name) or len(value) >= 16]
        return [self.password or "", *(value.split(" ")[-1] for value in (*values, self.authorization or ""))]


class Topics(Struct, frozen=True):
    partitions: typing.Annotated[int, Meta(ge=1, le=1024)] = 4
    retention: str = "14d"

    def __post_init__(self) -> None:
        duration(self.retention)


class DeadLetters(Struct, frozen=True):
    attempts: typing.Annotated[int, Meta(ge=1, le=10)] = 3
    flood: Positive = 100


class Reconcile(Struct, frozen=True):
    schedule: str = "0 2 * * *"  # cron, an interval, or "never"
    timezone: str = "UTC"
    full_every: str = "7d"
    repair: bool = True
    delete_unknown: bool = False
    settle: str = "5s"
    duty: typing.Annotated[float, Meta(gt=0, le=1)] = 0.5

    def __post_init__(self) -> None:
        duration(self.full_every)
        duration(self.settle)
        zone(self.timezone)
        if self.is_cron:
            try:
                CronSim(self.schedule, datetime.now())
            except CronSimError as error:
                raise ValueError(f'{self.schedule!r} is not a cron line ({error}). Try "0 2 * * *"') from None
        elif self.schedule != "never":
            duration(self.schedule)

    @property
    def is_cron(self) -> bool:
        return len(self.schedule.split()) > 2


class Keep(Struct, frozen=True):
    """How long rows that are accounted for stay."""

    changelog: str = "3d"
    outbox: str = "7d"
    inbox: str = "30d"
    archive_outbox: bool = False
    messages: bool = False

    def __post_init__(self) -> None:
        duration(self.changelog)
        if duration(self.inbox) < max(duration("7d"), duration(self.outbox)):
            raise ValueError("inbox must be at least 7d, and no less than outbox, or an event could run twice")


class Config(Struct, frozen=True):
    name: str
    owner: str | None = None
    handlers: str | None = None
    subscribe: tuple[str, ...] = ()
    outbox_topics: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()
    source: Source | None = None
    target: Target | None = None
    kafka: dict[str, Scalar] | None = None
    connect: Connect | None = None
    registry: Registry | None = None
    odata: OData | None = None
    topics: Topics = Topics()
    dead_letters: DeadLetters = DeadLetters()
    reconcile: Reconcile = Reconcile()
    keep: Keep = Keep()
    tables: dict[str, Settings] = field(default_factory=dict)
    # These are no keys of the file.
    folder: str = "."  # where it is
    other_source: str | None = None  # source.dsn, if that is not PostgreSQL; `source` is then None
    is_back: bool = False  # this is the pipeline that carries two-way tables from the target to the source

    @property
    def partner(self) -> "Config":
        """As much of the other direction's pipeline as it takes to name its schemas."""
        return Config(self.name.removesuffix("-back") if self.is_back else f"{self.name}-back")

    @property
    def slot(self) -> str:
        """Names the slot, the publication and the triggers."""
        return f"tieout_{self.name.replace('-', '_')}"

    @property
    def capture_schema(self) -> str:
        return self.slot.replace("_", "_capture_", 1)

    @property
    def state_schema(self) -> str:
        return self.slot.replace("_", "_state_", 1)

    @property
    def connector(self) -> str:
        return f"tieout-{self.name}"

    @property
    def changes_topic(self) -> str:
        return f"{self.name}.changes"

    @property
    def events_topic(self) -> str:
        return f"{self.name}.events"

    @property
    def captures(self) -> bool:
        """Whether this pipeline has triggers, an outbox, and a connector or a relay of its own."""
        return self.source is not None and (self.connect is not None or self.source.relay)

    @property
    def relays(self) -> bool:
        return self.source is not None and self.source.relay

    @property
    def has_connector(self) -> bool:
        return self.captures and not self.relays

    @property
    def polled_topic(self) -> str:
        return f"{self.name}.polled"

    @property
    def polled_topics(self) -> list[str]:
        return [self.polled_topic] * (self.kafka is not None and any(t.kind == "poll" for t in self.tables.values()))

    @property
    def unmarked_topics(self) -> list[str]:
        """Those with no heartbeat, whose end offsets are all that we know."""
        return [*self.foreign_topics, *self.polled_topics]

    @property
    def can_reconcile(self) -> bool:
        return bool(self.target and (self.source or self.other_source or any(map(is_apart, self.tables.values()))))

    @property
    def own_topics(self) -> list[str]:
        return [self.changes_topic, self.events_topic] if self.captures else []

    @property
    def subscribed_topics(self) -> list[str]:
        return [f"{name}.events" for name in self.subscribe]

    @property
    def foreign_topics(self) -> list[str]:
        """Those that someone else's connector writes, with no markers in them."""
        return [*self.outbox_topics, *(table.topic for table in self.tables.values() if table.topic)]

    @property
    def wal_slot(self) -> str:
        return f"{self.slot}__wal"

    @property
    def has_wal(self) -> bool:
        return any(table.kind == "wal" for table in self.tables.values())

    def wal_topic(self, table: Shape) -> str:
        """As Debezium names it."""
        return re.sub(r"[^A-Za-z0-9._-]", "_", f"{self.name}.wal.{table}")

    def topic_of(self, table: Table) -> str | None:
        """The topic of a table that has one of its own."""
        return self.wal_topic(table.source) if table.settings.kind == "wal" else table.settings.topic


def is_apart(table: Settings) -> bool:
    """Whether a table's rows come from somewhere other than source.dsn."""
    return table.capture in ("file", "odata") or table.source is not None


def load(path: Path) -> Config:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ConfigError(f"{path} is larger than 1 MB, the limit for a configuration. Is it the right file?")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ConfigError(f"There is no {path}. Write one with `tieout init`, or name it with --config.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as TOML: {error}.") from None
    try:
        return parse(document, path.resolve().parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse(document: dict[str, Any], folder: Path) -> Config:
    document = _expand(document, "")
    if isinstance(document.get("kafka"), dict):
        document["kafka"] = _flatten(document["kafka"])
    for section in ("config", "back"):
        if isinstance(connect := document.get("connect"), dict) and isinstance(connect.get(section), dict):
            connect[section] = _flatten(connect[section])
    config: Config = _convert(document, Config, "")
    if config.source and re.match(r"(?!postgres(ql)?://)[\w+]+://", config.source.dsn):
        if config.connect or config.source != Source(config.source.dsn):
            raise ConfigError("Only a PostgreSQL source takes [connect], `relay`, `outbox` or `emitters`. Remove it.")
        config = msgspec.structs.replace(config, source=None, other_source=config.source.dsn)
    _hide_secrets(config)
    _check(config)
    return msgspec.structs.replace(config, folder=str(folder))


def _expand(value: Any, where: str) -> Any:
    """Replace ${NAME} from the environment. Connect's own ${provider:...} has a colon, and passes through."""

    def variable(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            local = ' For the local stack: eval "$(tieout stack env)"' if found[1].startswith("TIEOUT_") else ""
            raise ConfigError(f"{where} reads ${{{found[1]}}}, which is not set. Export it.{local}")
        return os.environ[found[1]]

    if where.count(".") > 20:
        raise ConfigError(f"{where} is nested more deeply than any setting.")
    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, where) for item in value]
    return re.sub(r"\$\{(\w+)\}", variable, value) if isinstance(value, str) else value


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted bootstrap.servers as a nested table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{k}": v for k, v in _flatten(value).items()} if isinstance(value, dict) else {key: value}
    return flat


def _convert(section: Any, model: type[Any], where: str) -> Any:
    """Convert one section, inner ones first, so that an error can say exactly where it is."""
    place = f"[{where}]" if where else "the top level"
    if not isinstance(section, dict):
        raise ConfigError(f"{where} must be a section: write {place} on a line of its own.")
    fields = {known.name: known.type for known in msgspec.structs.fields(model) if known.name not in _NO_KEYS}
    values = dict(section)
    for key, value in section.items():
        inner = f"{where}.{key}".lstrip(".")
        if key not in fields:
            raise ConfigError(f"Unknown key {key!r} in {place}.{_suggestion(key, fields, model)}")
        if fields[key] == dict[str, Settings] and isinstance(value, dict):
            values[key] = {name: _convert(table, Settings, f"{inner}.{name}") for name, table in value.items()}
        for option in (fields[key], *typing.get_args(fields[key])):
            if isinstance(option, type(Struct)) and option is not Settings:
                values[key] = _convert(value, option, inner)
    try:
        return msgspec.convert(values, model, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"In {place}: {str(error).replace('$.', '').replace('Object missing', 'Missing')}.") from None


def _suggestion(key: str, fields: dict[str, Any], model: type[Any]) -> str:
    if model is not Config and key in Config.__struct_fields__:
        return " It belongs at the top of the file, above the first section."
    dotted = ' For a table in a schema, quote its name: [tables."schema.table"].' if model is Settings else ""
    return nearest(key, fields) or f" The keys here are {', '.join(fields)}.{dotted}"


def is_secret(setting: str) -> bool:
    return bool(_SECRET_SETTING.search(setting))


def _hide_secrets(config: Config) -> None:
    sections = [config.kafka or {}, *((config.connect.config, config.connect.back) if config.connect else ())]
    for name, value in (setting for section in sections for setting in section.items()):
        if is_secret(name) and not str(value).startswith("${"):
            hide(str(value))
    for url in config.notify:
        hide(url)
    for secret in config.odata.secrets if config.odata else ():
        hide(secret)
    if config.connect:
        if not _is_http(config.connect.url):
            raise ConfigError("connect.url must look like http://host:8083.")
        password = urlsplit(config.connect.url).password
        hide(password)
        hide(unquote(password or ""))


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise ConfigError(f"{name!r} cannot name a pipeline. Use up to 40 lower-case letters, digits, - and _.")
    return name


def _check_table(config: Config, name: str, table: Settings) -> None:
    if "*" in name and (table.topic or table.owners or is_apart(table) or config.other_source):
        raise ConfigError(f"{name!r} is a pattern, which this kind of table cannot be. Give each a section of its own.")
    if table.capture == "odata" and config.odata is None:
        raise ConfigError(f'[tables.{name}] is read by OData. Add [odata] with url = "https://...".')
    if table.sink and table.kind != "poll":
        raise ConfigError(f"[tables.{name}] is written to directly. Remove `sink`, which is for a polled side.")
    if table.owners and any(other.owners and bool(other.sink) != bool(table.sink) for other in config.tables.values()):
        raise ConfigError("Some two-way tables have a `sink` and some have not. Give each kind a pipeline of its own.")
    if table.sink and not config.handlers:
        raise ConfigError(f'[tables.{name}] names a sink. Say where it is, with handlers = "module:app".')


def _check(config: Config) -> None:
    for name in (config.name, *config.subscribe):
        check_name(name)
    if config.name in config.subscribe:
        raise ConfigError("A pipeline reads its own events already. Remove its name from subscribe.")
    foreign = bool(config.subscribe or config.foreign_topics)
    from_source = [table for table in config.tables.values() if not (table.topic or is_apart(table))]
    captured = [table for table in from_source if table.kind != "poll"]
    elsewhere = foreign or len(config.tables) > len(captured)
    if not (config.source or config.other_source) and (from_source or not elsewhere):
        raise ConfigError('There is nothing to read. Add [source] with dsn = "...", or subscribe = ["..."].')
    if config.target is None and (config.tables or config.handlers or foreign or config.kafka is None):
        raise ConfigError('There is nowhere to write. Add [target] with dsn = "...".')
    shared = any(table.owners for table in config.tables.values())
    if config.kafka is None and (config.captures or foreign or config.handlers or config.has_wal or shared):
        raise ConfigError('Streaming needs Kafka. Add [kafka] with "bootstrap.servers" = "host:9092".')
    if config.kafka is not None and not config.captures and (captured or not elsewhere):
        if config.other_source:
            raise ConfigError('Only PostgreSQL takes our triggers. Give each table capture = "poll", or a `topic`.')
        raise ConfigError(
            'Capture needs Kafka Connect. Add [connect] with url = "http://host:8083", or set relay = true in [source].'
        )
    if config.relays and (config.connect or config.has_wal):
        raise ConfigError('The relay stands in for Debezium. Remove `relay`, or else [connect] and capture = "wal".')
    for name, table in config.tables.items():
        _check_table(config, name, table)
    if config.registry:
        shared_registry(config.registry.url)
    if config.kafka is not None and "bootstrap.servers" not in config.kafka:
        raise ConfigError('[kafka] lacks "bootstrap.servers" = "host:9092".')
    for name, value in (config.kafka or {}).items():
        allowed, harm = _KAFKA_GUARDS.get(name.removeprefix("topic."), (None, ""))
        if allowed is not None and str(value).lower() not in allowed:
            raise ConfigError(f'"{name}" = {value!r} in [kafka] could {harm}. Remove it.')
