"""What tieout.toml says, and the names that follow from it."""

import base64
import re
import typing
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct, field

from tieout.config.kinds import LogSettings, TopicSettings, TriggerSettings
from tieout.model.settings import Settings
from tieout.model.times import duration, zone

Scalar = str | int | float | bool
Positive = typing.Annotated[int, Meta(ge=1)]

_SECRET_SETTING = re.compile(r"password|secret|jaas|\.key\.pem|token", re.IGNORECASE)


class SourceSection(Struct, frozen=True):
    dsn: str
    emitters: tuple[str, ...] = ()  # roles that may call tieout.emit
    outbox: str | None = None  # an outbox table of the user's, in Debezium's shape
    relay: bool = False  # we publish the outbox and the changelog ourselves, with no Debezium
    filtered_publications: tuple[str, ...] = ()  # FOR ALL TABLES, but their readers skip tables that they do not know


class TargetSection(Struct, frozen=True):
    dsn: str
    filtered_publications: tuple[str, ...] = ()


class ConnectSection(Struct, frozen=True):
    url: str
    config: dict[str, Scalar] = field(default_factory=dict)
    back: dict[str, Scalar] = field(default_factory=dict)  # for the connector on the target of a two-way table


class RegistrySection(Struct, frozen=True):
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
        if not is_http(self.url) or "@" in urlsplit(self.url).netloc:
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
    connect: str | None = None  # the Connect whose connectors write the foreign topics, if it is not connect.url

    def __post_init__(self) -> None:
        duration(self.retention)


class DeadLetters(Struct, frozen=True):
    attempts: typing.Annotated[int, Meta(ge=1, le=10)] = 3
    flood: Positive = 100


class Reconcile(Struct, frozen=True):
    schedule: str = "0 2 * * *"  # cron, an interval, or "never"
    timezone: str = "UTC"
    full_every: str = "7d"
    repair: bool = True  # in a file that does not say, only where tieout is the replica's writer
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


class Sides(Struct, frozen=True):
    """What messages call a direction's two databases: always what tieout.toml calls them."""

    source: str = "source"
    target: str = "target"


class Config(Struct, frozen=True):
    name: str
    owner: str | None = None
    handlers: str | None = None
    consistency: typing.Literal["transaction", "key"] = "transaction"
    subscribe: tuple[str, ...] = ()
    outbox_topics: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()
    source: SourceSection | None = None
    target: TargetSection | None = None
    kafka: dict[str, Scalar] | None = None
    connect: ConnectSection | None = None
    registry: RegistrySection | None = None
    odata: OData | None = None
    topics: Topics = Topics()
    dead_letters: DeadLetters = DeadLetters()
    reconcile: Reconcile = Reconcile()
    keep: Keep = Keep()
    tables: dict[str, Settings] = field(default_factory=dict)
    # The rest are not keys of tieout.toml.
    folder: str = "."  # the folder of tieout.toml
    loaded_from: str | None = None
    other_source: str | None = None  # source.dsn, if that is not PostgreSQL; `source` is then None
    is_back: bool = False  # this is the pipeline that carries two-way tables from the target to the source
    sides: Sides = Sides()

    @property
    def command(self) -> str:
        """How a command for this direction starts, unless it is one that covers both."""
        return "tieout --back" if self.is_back else "tieout"

    @property
    def reads_envelopes(self) -> bool:
        return self.has_wal or bool(self.foreign_topics)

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
    def trigger_schema(self) -> str:
        """Has the functions that write messages for any role, so that no reader of our tables can call them."""
        return self.slot.replace("_", "_trigger_", 1)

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
    def installs(self) -> bool:
        """Whether the source gets our outbox and changelog, with a connector or a relay to send them."""
        return self.source is not None and (self.connect is not None or self.source.relay)

    @property
    def relays(self) -> bool:
        return self.source is not None and self.source.relay

    @property
    def has_connector(self) -> bool:
        return self.installs and not self.relays

    @property
    def by_key(self) -> bool:
        return self.consistency == "key"

    @property
    def keeps_order(self) -> bool:
        """Whether it has changes that are applied as whole transactions, in commit order."""
        return self.installs and not self.by_key and any(isinstance(t, TriggerSettings) for t in self.tables.values())

    def partitions_of(self, topic: str) -> int:
        return 1 if topic == self.changes_topic and not self.by_key else self.topics.partitions

    @property
    def can_reconcile(self) -> bool:
        return bool(
            self.target and (self.source or self.other_source or any(t.has_own_source for t in self.tables.values()))
        )

    @property
    def own_topics(self) -> list[str]:
        return [self.changes_topic, self.events_topic] if self.installs else []

    @property
    def subscribed_topics(self) -> list[str]:
        return [f"{name}.events" for name in self.subscribe]

    @property
    def foreign_topics(self) -> list[str]:
        """Those that someone else's connector writes, with no markers in them."""
        return [*self.outbox_topics, *(t.topic for t in self.tables.values() if isinstance(t, TopicSettings))]

    @property
    def wal_slot(self) -> str:
        return f"{self.slot}__wal"

    @property
    def has_wal(self) -> bool:
        return any(isinstance(table, LogSettings) for table in self.tables.values())


def is_secret(setting: str) -> bool:
    return bool(_SECRET_SETTING.search(setting))


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
