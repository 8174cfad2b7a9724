"""Kafka Connect's REST interface."""

import re
from typing import Any

import msgspec
import tenacity

from tieout.config import without_login
from tieout.model.errors import ConfigError, Outage, TieoutError, redact
from tieout.model.retry import wait_until

_BUSY_SECONDS = 90


class Status(msgspec.Struct):
    """`state` is the task's, where there is one: the connector itself stays RUNNING when its task has failed."""

    state: str
    error: str | None = None


class _Busy(Outage):
    """A rebalance, or a request that timed out inside Connect."""


class Connect:
    def __init__(self, url: str, name: str, *, patient: bool = True) -> None:
        """One that is not `patient` answers within seconds, and does not wait for a rebalance."""
        self.name = name
        self._path = f"/connectors/{name}"
        self._patience = _BUSY_SECONDS if patient else 0
        self._url = url
        self._shown = without_login(url)

    def _call(self, method: str, path: str, body: object = None) -> Any:
        """The answer's JSON, or None if there is no such thing."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
            stop=tenacity.stop_after_delay(self._patience),
            reraise=True,
        )
        return retrying(self._send, method, path, body)

    def _send(self, method: str, path: str, body: object) -> Any:
        import httpx  # it is slow to load, and many commands never get here

        timeout = httpx.Timeout(self._patience + 10 if self._patience else 3, connect=5)
        try:
            # Loading the trusted certificates takes longer than the call, and plain HTTP has no use for them.
            answer = httpx.request(
                method,
                self._url.rstrip("/") + path,
                json=body,
                timeout=timeout,
                verify=self._url.lower().startswith("https"),
            )
        except httpx.TransportError as error:
            raise Outage(
                f"Connect does not answer at {self._shown}: {error}. Check connect.url and the worker."
            ) from None
        if answer.status_code in (401, 403):
            raise ConfigError(f"Connect at {self._shown} refuses us. Put user:password@ in connect.url.")
        try:
            content = answer.json() if answer.content else {}
        except ValueError:
            error_type = Outage if answer.is_server_error else ConfigError
            raise error_type(
                f"{self._shown} does not answer as Connect does (HTTP {answer.status_code}). Check connect.url."
            ) from None
        if answer.is_success:
            return content
        if answer.status_code == 404:
            return None
        busy = answer.status_code == 409 or answer.is_server_error
        raise (_Busy if busy else ConfigError)(f"Connect says: {content.get('message', answer.status_code)}")

    def require_plugin(self, connector_class: str) -> None:
        plugins = {
            plugin["class"]: plugin.get("version") or "" for plugin in self._call("GET", "/connector-plugins") or ()
        }
        if connector_class not in plugins:
            raise ConfigError(f"Connect has no {connector_class}. Add Debezium 3.7.1 or later to its plugin.path.")
        if [int(part) for part in re.findall(r"\d+", plugins[connector_class])[:3]] < [3, 7, 1]:
            raise ConfigError(
                f"Debezium {plugins[connector_class]} can skip changes on restart. Upgrade it to 3.7.1 or later."
            )

    def validate(self, settings: dict[str, str]) -> None:
        """Connect answers 200 even to a configuration that it finds wrong."""
        path = f"/connector-plugins/{settings['connector.class']}/config/validate"
        values = [entry["value"] for entry in self._call("PUT", path, settings | {"name": self.name})["configs"]]
        if errors := [f"{value['name']}: {error}" for value in values if value for error in value["errors"]]:
            raise ConfigError(f"Connect refuses the connector. {' '.join(errors)} Mend it in [connect.config].")

    def settings(self) -> dict[str, str] | None:
        found: dict[str, str] | None = self._call("GET", f"{self._path}/config")
        return found and {name: value for name, value in found.items() if name != "name"}

    def status(self) -> Status:
        found = self._call("GET", f"{self._path}/status")
        if found is None:
            return Status("MISSING")
        connector, tasks = found["connector"], found["tasks"]
        if connector["state"] == "RUNNING" and not tasks:
            return Status("STARTING")
        part = tasks[0] if connector["state"] == "RUNNING" else connector
        return Status(part["state"], _causes(part["trace"]) if part.get("trace") else None)

    def put(self, settings: dict[str, str]) -> None:
        self._call("PUT", f"{self._path}/config", settings)

    def start(self, seconds: float = 90) -> None:
        """Resume or revive the connector, and wait for its task. Putting the same settings again does neither."""
        failed = self.status().state == "FAILED"
        self._call("PUT", f"{self._path}/resume")  # always: a stopped one is UNASSIGNED while it takes new settings
        if failed:
            self.restart()
            wait_until(lambda: self.status().state != "FAILED", 3)
        self._await("RUNNING", seconds)

    def restart(self) -> None:
        self._call("POST", f"{self._path}/restart?includeTasks=true")

    def stop(self) -> None:
        """Connect's own pause keeps the task's session in the source, and the source's shutdown waits for it."""
        if self._call("PUT", f"{self._path}/stop") is not None:
            self._await("STOPPED")

    def forget_offsets(self) -> None:
        """Whoever drops or makes a slot must do this: offsets ahead of a slot skip changes in silence."""
        self.stop()
        if (self._call("GET", f"{self._path}/offsets") or {}).get("offsets"):
            self._call("DELETE", f"{self._path}/offsets")

    def create_stopped(self, settings: dict[str, str]) -> None:
        """Offsets outlive a deleted connector, and can be reached only through one of the same name."""
        self._call("POST", "/connectors", {"name": self.name, "config": settings, "initial_state": "STOPPED"})
        self._await("STOPPED")

    def delete(self) -> None:
        self._call("DELETE", self._path)

    def _await(self, wanted: str, seconds: float = 60) -> None:
        enough = {wanted, "FAILED"} if wanted == "RUNNING" else {wanted}
        wait_until(lambda: self.status().state in enough, seconds)
        if (status := self.status()).state != wanted:
            said = f"Connect says: {status.error}" if status.error else "See the worker's log."
            raise TieoutError(f"The connector {self.name} is {status.state}, and should be {wanted}. {said}")


def _causes(trace: str) -> str:
    """A Java trace's messages, without its frames."""
    lines = [line.removeprefix("Caused by: ") for line in trace.splitlines() if line and not line[0].isspace()]
    return redact(" <- ".join(lines))[:1500]
