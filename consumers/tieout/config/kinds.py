"""The settings of each kind of capture. `capture/kinds.py` says which class does the work for each."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from tieout.model.errors import ConfigError
from tieout.model.settings import Settings
from tieout.model.tables import Table
from tieout.model.times import duration


class Files(Struct, frozen=True):
    """`file = { ... }` of a table that comes as exports."""

    snapshots: str | None = None  # a pattern, from the folder of tieout.toml
    increments: str | None = None
    deleted: str | None = None  # the column that flags a deleted row
    order: Literal["name", "modified"] = "name"
    settle: str = "2s"  # how long a file must have stood still
    encoding: str = "utf-8-sig"
    separator: Annotated[str, Meta(pattern=r'^[^\w"\r\n ]$')] | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    nulls: tuple[str, ...] = ()
    trim: bool = True
    totals: tuple[str, ...] = ("total", "totals", "subtotal", "grand total", "sum", "summe", "gesamt", "итого", "всего")

    def __post_init__(self) -> None:
        duration(self.settle)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f'{self.encoding!r} is not an encoding. Use a name such as "cp1251"') from None


class TriggerSettings(Settings, frozen=True):
    version_type: ClassVar[str] = "bigint"
    installs: ClassVar[bool] = True
    can_be_two_way: ClassVar[bool] = True


class LogSettings(Settings, frozen=True):
    installs: ClassVar[bool] = True


class TopicSettings(Settings, frozen=True):
    topic: str = ""

    def __post_init__(self) -> None:
        if self.capture != "trigger" or not re.fullmatch(r"[\w.-]{1,249}", self.topic, re.ASCII):
            raise ValueError("`topic` must be a topic's name, and leaves nothing to `capture`")
        super().__post_init__()

    @property
    def what_is_captured(self) -> tuple[object, ...]:
        return *super().what_is_captured, self.topic


class PollSettings(Settings, frozen=True):
    can_be_two_way: ClassVar[bool] = True

    cursor: str | None = None
    overlap: str = "5m"
    changes: str | None = None  # a change table that has the cursor and the key's columns
    interval: str | None = None
    expect: str | None = None  # the longest that it goes without news
    source: str | None = None  # "module:Class", a `tieout.Source`
    entity: str | None = None  # OData's name for it
    file: Files = Files()

    def __post_init__(self) -> None:
        for interval in filter(None, (self.overlap, self.interval, self.expect)):
            duration(interval)
        if self.changes and not self.cursor:
            raise ValueError("`changes` needs `cursor`, the column that orders the change table")
        super().__post_init__()

    @classmethod
    def of(cls, settings: Settings) -> "PollSettings":
        """A table of any other kind is read as a polled one with no cursor is."""
        if isinstance(settings, PollSettings):
            return settings
        return cls(key=settings.key, exclude=settings.exclude, types=settings.types, timezone=settings.timezone)

    @property
    def has_own_source(self) -> bool:
        return self.capture != "poll" or self.source is not None

    @property
    def what_is_captured(self) -> tuple[object, ...]:
        return *super().what_is_captured, self.cursor

    @property
    def poll_interval(self) -> timedelta:
        """A whole scan is the only way to poll where there is no cursor, and it is not cheap."""
        usual = (
            "5s" if self.capture == "file" else "1m" if not self.cursor else "10s" if self.capture == "odata" else "1s"
        )
        return duration(self.interval or usual)


# By the value of `capture`.
SETTINGS: dict[str, type[Settings]] = {"trigger": TriggerSettings, "wal": LogSettings}
SETTINGS |= dict.fromkeys(("poll", "file", "odata"), PollSettings)


def settings_type(section: Mapping[str, object], place: str) -> type[Settings]:
    """For a table's section, as the file or the target has it."""
    if section.get("topic") is not None:
        return TopicSettings
    if (name := str(section.get("capture", "trigger"))) not in SETTINGS:
        raise ConfigError(
            f"In {place}: {name!r} is no kind of `capture`. Choose from {', '.join(map(repr, SETTINGS))}."
        )
    return SETTINGS[name]


def stored_table(spec: dict[str, Any]) -> Table:
    """From its JSON in the target. msgspec alone would give the base class of its settings."""
    settings = msgspec.convert(spec["settings"], settings_type(spec["settings"], f"[tables.{spec['name']}]"))
    return msgspec.structs.replace(msgspec.convert(spec | {"settings": {}}, Table), settings=settings)
