"""The settings by which a connector keeps out of the way of the source's commits and of its shutdown."""

from tieout.config import Config

# A source that shuts down waits until each reader of its log has confirmed all of it, or has gone. A connector that
# reads on leaves at its next heartbeat, which fails. One that is stuck, as when Kafka is down, must be timed out by the
# source. So Debezium's keep-alive thread, which would answer for it, is put to sleep. The timeout is longer than
# Connect's default offset.flush.interval.ms, because each flush answers too, and so a slow connector is not cut off.
_TIMING_OUT = {"status.update.interval.ms": "86400000", "driver.options": "-c wal_sender_timeout=75s"}


def yielding(config: Config, settings: dict[str, str]) -> dict[str, str]:
    stand_aside = f"select {config.capture_schema}.stand_aside('{config.slot}')"
    calls = {
        name: "; ".join(filter(None, [stand_aside, settings.get(name)]))
        for name in ("database.initial.statements", "heartbeat.action.query")
    }
    return _TIMING_OUT | settings | calls | ({} if "heartbeat.interval.ms" in settings else _heartbeats(settings))


def _heartbeats(settings: dict[str, str]) -> dict[str, str]:
    """For the second connector, which has no other use for them. Their records are dropped."""
    return {
        "heartbeat.interval.ms": "5000",
        "predicates": f"{settings['predicates']},isHeartbeat",
        "predicates.isHeartbeat.type": "org.apache.kafka.connect.transforms.predicates.TopicNameMatches",
        "predicates.isHeartbeat.pattern": "__debezium-heartbeat[.].*",
        "transforms": f"{settings['transforms']},heartbeats",
        "transforms.heartbeats.type": "org.apache.kafka.connect.transforms.Filter",
        "transforms.heartbeats.predicate": "isHeartbeat",
    }
