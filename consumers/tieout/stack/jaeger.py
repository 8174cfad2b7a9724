"""A local Jaeger, where one is installed. It keeps its traces in memory."""

import os
import shutil
from importlib import resources
from pathlib import Path
from typing import Any

import httpx
import msgspec

from tieout.model.errors import ConfigError
from tieout.stack import system
from tieout.stack.service import Service, port_is_open

VERSION = "2.12.0"
PORTS = ("OTLP", "QUERY", "GRPC")


def built() -> Path:
    """Where scripts/ops-jaeger puts the one that it builds."""
    return system.cache_dir() / f"jaeger-{VERSION}" / "jaeger"


def program() -> str | None:
    return shutil.which("jaeger") or shutil.which(built())


class Jaeger(Service):
    def __init__(self, folder: Path) -> None:
        super().__init__("jaeger", folder)
        self._file = self.folder / "ports.json"

    @property
    def ports(self) -> dict[str, int]:
        return msgspec.json.decode(self._file.read_bytes(), type=dict[str, int]) if self._file.exists() else {}

    @ports.setter
    def ports(self, ports: dict[str, int]) -> None:
        self.folder.mkdir(exist_ok=True)
        self._file.write_bytes(msgspec.json.encode(ports))

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.ports['QUERY']}"

    def env(self) -> dict[str, str]:
        """What makes a process send its spans here. Nothing, unless Jaeger is running."""
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.ports['OTLP']}"} if self.process() else {}

    def spawn_options(self) -> dict[str, Any]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "JAEGER_"))}
        ports = {f"JAEGER_{name}_PORT": str(port) for name, port in self.ports.items()}
        return {"env": inherited | ports | {"OTEL_TRACES_SAMPLER": "always_off"}}  # it would trace its own queries

    def prepare(self) -> list[str]:
        if (found := program()) is None:
            raise ConfigError("Jaeger is not installed. Put Jaeger 2 on PATH as `jaeger`.")
        return [found, "--config", str(resources.files("tieout_observability") / "jaeger.yaml")]

    def is_ready(self) -> bool:
        return port_is_open(self.ports["QUERY"]) and port_is_open(self.ports["OTLP"])

    def search(self, service: str, **parameters: str | int) -> list[dict[str, Any]]:
        """Traces as the query API gives them."""
        answer = httpx.get(f"{self.url}/api/traces", params={"service": service, **parameters}, trust_env=False)
        return answer.raise_for_status().json()["data"] or []

    def address(self, trace_id: str) -> str:
        """The trace's page, or its JSON where Jaeger was built from its Go module, which lacks the pages."""
        has_pages = "jaeger-ui-root" in httpx.get(self.url, trust_env=False).text
        return f"{self.url}/{'trace' if has_pages else 'api/traces'}/{trace_id}"
