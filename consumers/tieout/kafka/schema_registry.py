"""Confluent's client for a schema registry, with its failures sorted into outages and bad messages."""

import contextlib
import functools
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit
from uuid import UUID

from tieout.config import without_login
from tieout.config.rules import check_url
from tieout.model.errors import BadMessage, ConfigError, Outage, TieoutError
from tieout.model.retry import summary

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

_KEPT = 1024
_MOST_REFERENCES = 100


_UNKNOWN = (40401, 40402, 40403)  # subject, version, schema; a bare 404 may be a proxy's, and proves nothing
_REFUSED = (409, 422)  # an incompatible or invalid schema


class Registry:
    """Credentials go in the URL, as user:password@. Answers are cached, and failures are not."""

    def __init__(self, url: str) -> None:
        check_url("registry.url", url, 8081)
        parts, self._shown = urlsplit(url), without_login(url)
        self._login = parts.username and f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        self.schema = lru_cache(_KEPT)(self._fetch)
        self._register = lru_cache(_KEPT)(self._post)

    @functools.cached_property
    def _client(self) -> "SchemaRegistryClient":
        from confluent_kafka.schema_registry import SchemaRegistryClient  # it is slow to load

        # Whoever called us waits out an outage, and keeps its place in the consumer group meanwhile.
        settings = {"url": self._shown, "max.retries": 0, "timeout": 10}
        return SchemaRegistryClient(settings | ({"basic.auth.user.info": self._login} if self._login else {}))

    def register(self, subject: str, schema: Any) -> int:
        """`schema` is its text, or its JSON as Python values. Registering it again gives the same id."""
        return self._register(subject, schema if isinstance(schema, str) else json.dumps(schema))

    def _post(self, subject: str, schema: str) -> int:
        from confluent_kafka.schema_registry import Schema

        with self._asking(subject, registering=True):
            return int(self._client.register_schema(subject, Schema(schema, "AVRO")))

    def _fetch(self, schema_id: int) -> str:
        """The schema's text, with the schemas that it refers to written into it."""
        guid = str(UUID(int=schema_id - (1 << 128))) if schema_id >> 128 else None
        with self._asking(f"schema {guid or schema_id}"):
            schema = self._client.get_schema_by_guid(guid) if guid else self._client.get_schema(schema_id)
            text, references, texts = _avro_text(schema), list(schema.references or ()), dict[str, str]()
        while references:
            if (name := (reference := references.pop()).name or "") not in texts:
                if len(texts) == _MOST_REFERENCES:
                    raise BadMessage(f"The record's schema refers to more than {_MOST_REFERENCES} others. Simplify it.")
                with self._asking(f"version {reference.version} of {reference.subject}"):
                    schema = self._client.get_version(reference.subject or "", reference.version or 0).schema
                    texts[name] = _avro_text(schema)
                references += schema.references or ()
        try:
            return json.dumps(_inline(json.loads(text), "", texts)) if texts else text
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise BadMessage("The record's schema, or one that it refers to, is not Avro. Discard it.") from None

    @contextlib.contextmanager
    def _asking(self, what: str, *, registering: bool = False) -> Iterator[None]:
        """Only a registry's own clear answer can blame a message. Anything else is an outage."""
        try:
            yield
        except TieoutError:
            raise
        except Exception as error:  # the client lets through whatever its transport or an odd answer raises
            status, shown = getattr(error, "http_status_code", None), self._shown
            if registering and status in _REFUSED:
                said = str(getattr(error, "error_message", ""))[:300]
                raise ConfigError(f"The registry refuses the schema for {what}: {said}. Mend the schema.") from None
            if not registering and status == 404 and getattr(error, "error_code", None) in _UNKNOWN:
                raise BadMessage(f"{shown} has no {what}. Check that the producer uses this registry.") from None
            if status in (401, 403):
                raise Outage(f"The registry at {shown} refuses us. Put user:password@ in registry.url.") from None
            if status:
                raise Outage(
                    f"{shown} does not answer as a registry does (HTTP {status}). Check it, and registry.url."
                ) from None
            raise Outage(f"The registry does not answer at {shown}: {summary(error)}. Check registry.url.") from None


def _avro_text(schema: "Schema") -> str:
    if not isinstance(schema.schema_str, str):
        raise ValueError("its answer has no schema")
    if (schema.schema_type or "AVRO") != "AVRO":
        raise BadMessage(
            f"The record's schema is {str(schema.schema_type)[:20]}. Have the producer write Avro or JSON."
        )
    return schema.schema_str


@lru_cache(16)
def shared_registry(url: str) -> Registry:
    """One client, and so one cache, for each registry."""
    return Registry(url)


def _inline(node: Any, namespace: str, texts: dict[str, str]) -> Any:
    """Replace the first use of each name in `texts` with its definition."""
    if isinstance(node, list):
        return [_inline(item, namespace, texts) for item in node]
    if isinstance(node, str):
        text = texts.pop(f"{namespace}.{node}", None) or texts.pop(node, None)
        return _inline({"namespace": ""} | json.loads(text), "", texts) if text else node
    if node.get("type") == "record":
        namespace = node["name"].rpartition(".")[0] if "." in node.get("name", "") else node.get("namespace", namespace)
    parts = ("type", "fields", "items", "values")
    return {key: _inline(value, namespace, texts) if key in parts else value for key, value in node.items()}
