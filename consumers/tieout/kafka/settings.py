"""librdkafka's settings: ours, the user's on top, and on top of those the ones that the guarantees need."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import KafkaException

from tieout.config import Config
from tieout.model.errors import ConfigError

T = TypeVar("T")

_CONSUMER_DEFAULTS = {
    # The sticky ones balance across topics, and can leave one consumer all the changes and another the idle events.
    "partition.assignment.strategy": "roundrobin",
    "session.timeout.ms": 10000,
    "heartbeat.interval.ms": 1000,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 5,  # the default second starves a fast consumer
    "fetch.max.bytes": 4 << 20,
    "queued.max.messages.kbytes": 12 << 10,
    "topic.metadata.refresh.interval.ms": 10000,
    "reconnect.backoff.max.ms": 1000,
    "check.crcs": True,
}
_CLASSIC_ONLY = ("partition.assignment.strategy", "session.timeout.ms", "heartbeat.interval.ms")
_GUARANTEES = {"enable.auto.commit": False, "enable.auto.offset.store": False, "auto.offset.reset": "error"}


def common(config: Config) -> dict[str, Any]:
    if config.kafka is None:
        raise ConfigError('This needs Kafka. Add [kafka] with "bootstrap.servers" = "host:9092".')
    # At its usual level the library reports each reconnection. We report an outage once, where it stops work.
    return {"log_level": 2, "logger": logging.getLogger("librdkafka"), **config.kafka}


def consumer(config: Config) -> dict[str, Any]:
    given = common(config)
    classic = given.get("group.protocol", "classic") == "classic"
    defaults = {name: value for name, value in _CONSUMER_DEFAULTS.items() if classic or name not in _CLASSIC_ONLY}
    if config.reads_envelopes:  # envelopes come compressed, and their schemas expand thirtyfold
        defaults |= {"fetch.max.bytes": 1_000_000, "max.partition.fetch.bytes": 100_000}
    return {**defaults, **given, **_GUARANTEES, "group.id": config.name}


def client(make: Callable[[dict[str, Any]], T], settings: dict[str, Any]) -> T:
    try:
        return make(settings)
    except KafkaException as error:
        raise ConfigError(f"[kafka] is refused: {error.args[0].str()}. Correct or remove that setting.") from None
