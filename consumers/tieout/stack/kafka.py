"""A local Kafka broker and a Connect worker with Debezium."""

from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import httpx

from tieout.stack import jars, system
from tieout.stack.service import Service, port_is_open

WORKER_SETTINGS = {
    "group.id": "tieout-connect",
    "key.converter": "org.apache.kafka.connect.storage.StringConverter",
    "value.converter": "org.apache.kafka.connect.storage.StringConverter",
    "config.storage.topic": "connect-configs",
    "offset.storage.topic": "connect-offsets",
    "status.storage.topic": "connect-status",
    "offset.storage.partitions": "1",
    "status.storage.partitions": "1",
    "offset.flush.interval.ms": "1000",
    "scheduled.rebalance.max.delay.ms": "0",
    "session.timeout.ms": "6000",
    "heartbeat.interval.ms": "1000",
    "plugin.discovery": "service_load",
    "config.providers": "env",
    "config.providers.env.class": "org.apache.kafka.common.config.provider.EnvVarConfigProvider",
    "config.providers.env.param.allowlist.pattern": "TIEOUT_.*",
}


class _Java(Service):
    def configure(self, settings: Mapping[str, object]) -> str:
        path = self.folder / f"{self.name}.properties"
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return str(path)

    def java(self, heap: str, *arguments: str) -> list[str]:
        logging = resources.files(__package__) / "log4j2.properties"
        options = [f"-Xmx{heap}", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", f"-Dlog4j2.configurationFile={logging}"]
        return [str(system.java()), *options, "-cp", f"{jars.kafka()}/*", *arguments]


class Broker(_Java):
    """Node `node` of a KRaft cluster. The first node is also the controller."""

    def __init__(self, folder: Path, cluster_id: str, port: int, controller_port: int, node: int, nodes: int) -> None:
        super().__init__("kafka" if node == 1 else f"kafka{node}", folder)
        self.port = port
        self._cluster_id = cluster_id
        controller = f",CONTROLLER://127.0.0.1:{controller_port}" if node == 1 else ""
        self.settings: dict[str, object] = {
            "process.roles": "broker,controller" if node == 1 else "broker",
            "node.id": node,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://127.0.0.1:{port}{controller}",
            "advertised.listeners": f"PLAINTEXT://127.0.0.1:{port}",
            "log.dirs": self.folder / "data",
            "offsets.topic.replication.factor": nodes,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": nodes,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "auto.create.topics.enable": "false",
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
        }

    def prepare(self) -> list[str]:
        path = self.configure(self.settings)
        if not (self.folder / "data" / "meta.properties").exists():
            self.run_step(self.java("128m", "kafka.tools.StorageTool", "format", f"-t={self._cluster_id}", "-c", path))
        return self.java("512m", "kafka.Kafka", path)

    def is_ready(self) -> bool:
        return port_is_open(self.port)


class Worker(_Java):
    def __init__(self, folder: Path, port: int, brokers: Sequence[Broker], name: str = "connect") -> None:
        super().__init__(name, folder)
        self.url = f"http://127.0.0.1:{port}"
        self.heap = "768m"
        self.settings: dict[str, object] = {
            **WORKER_SETTINGS,
            "bootstrap.servers": ",".join(f"127.0.0.1:{broker.port}" for broker in brokers),
            "listeners": self.url,
            **{f"{store}.storage.replication.factor": len(brokers) for store in ("config", "offset", "status")},
        }

    def plugins(self) -> list[Path]:
        """PostgreSQL's connector, and any other that has been fetched."""
        return sorted({jars.debezium("postgres"), *jars.fetched_connectors()})

    def prepare(self) -> list[str]:
        plugins = self.folder / "plugins"  # Connect takes each folder below this one as a plugin
        plugins.mkdir(exist_ok=True)
        for stale in plugins.iterdir():
            stale.unlink()
        for plugin in self.plugins():
            (plugins / plugin.name).symlink_to(plugin)
        path = self.configure({**self.settings, "plugin.path": plugins})
        return self.java(self.heap, "org.apache.kafka.connect.cli.ConnectDistributed", path)

    def is_ready(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False
