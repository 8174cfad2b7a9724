"""A client for a schema registry with Confluent's interface."""

import json
from functools import lru_cache
from typing import Any
from urllib.parse import quote
from uuid import UUID

import msgspec

from tieout.model.errors import BadMessage, ConfigError, Outage, hide

_KEPT = 1024
_MOST_REFERENCES = 100
_UNKNOWN = (40401, 40402, 40403)  # subject, version, schema; a bare 404 may be a proxy's, and proves nothing
_REFUSED = (409, 422)  # an incompatible or invalid schema


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _Answer(msgspec.Struct):
    id: int | None = None
    schema: str | None = None
    schemaType: str = "AVRO"
    references: list[_Reference] | None = None
    error_code: int = 0
    message: str = ""


class Registry:
    """Credentials go in the URL, as user:password@. Answers are cached, and failures are not."""

    def __init__(self, url: str) -> None:
        import httpx  # most commands never need it, and it is slow to load

        try:
            parts = httpx.URL(url)
        except httpx.InvalidURL:
            parts = httpx.URL()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ConfigError("registry.url must look like http://host:8081.")
        hide(parts.password)
        hide(parts.userinfo.decode().partition(":")[2])
        self._shown = parts.copy_with(username=None, password=None)
        self._auth = (parts.username, parts.password) if parts.userinfo else None
        self._schema = lru_cache(_KEPT)(self._fetch)
        self._register = lru_cache(_KEPT)(self._post)

    def schema(self, schema_id: int) -> str:
        """The schema's text, with the schemas that it refers to written into it."""
        return self._schema(schema_id)

    def register(self, subject: str, schema: Any) -> int:
        """`schema` is its text, or its JSON as Python values. Registering it again gives the same id."""
        return self._register(subject, schema if isinstance(schema, str) else json.dumps(schema))

    def _post(self, subject: str, schema: str) -> int:
        answer = self._call(f"/subjects/{quote(subject, safe='')}/versions", {"schema": schema})
        if answer.id is None:
            raise ConfigError(
                f"The registry refuses the schema for {subject}: {answer.message[:300]}. Mend the schema."
            )
        return answer.id

    def _fetch(self, schema_id: int) -> str:
        guid = UUID(int=schema_id - (1 << 128)) if schema_id >> 128 else None
        text, references = self._get(f"/schemas/guids/{guid}" if guid else f"/schemas/ids/{schema_id}")
        if not references:
            return text
        texts: dict[str, str] = {}
        while references:
            reference = references.pop()
            if reference.name not in texts:
                if len(texts) == _MOST_REFERENCES:
                    raise BadMessage(f"The record's schema refers to more than {_MOST_REFERENCES} others. Simplify it.")
                path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
                texts[reference.name], more = self._get(path)
                references += more
        try:
            return json.dumps(_inline(json.loads(text), "", texts))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise BadMessage("The record's schema, or one that it refers to, is not Avro. Discard it.") from None

    def _get(self, path: str) -> tuple[str, list[_Reference]]:
        answer = self._call(path)
        if answer.schema is None:
            raise BadMessage(f"{self._shown} has no {path}. Check that the producer uses this registry.")
        if answer.schemaType != "AVRO":
            raise BadMessage(f"The record's schema is {answer.schemaType[:20]}. Have the producer write Avro or JSON.")
        return answer.schema, answer.references or []

    def _call(self, path: str, body: object = None) -> _Answer:
        import httpx

        try:
            response = httpx.request(
                "POST" if body else "GET",
                str(self._shown).rstrip("/") + path,
                json=body,
                auth=self._auth,
                headers={"Content-Type": "application/vnd.schemaregistry.v1+json"},
                timeout=10,
                verify=self._shown.scheme == "https",  # loading certificates is slow, and plain HTTP needs none
            )
        except httpx.HTTPError as error:
            raise Outage(f"The registry does not answer at {self._shown}: {error}. Check registry.url.") from None
        status = response.status_code
        if status in (401, 403):
            raise Outage(f"The registry at {self._shown} refuses us. Put user:password@ in registry.url.")
        try:
            answer = msgspec.json.decode(response.content, type=_Answer)
        except (ValueError, msgspec.DecodeError, RecursionError):
            answer = _Answer()
        found = response.is_success and (answer.id if body else answer.schema) is not None
        if found or (status in _REFUSED if body else status == 404 and answer.error_code in _UNKNOWN):
            return answer
        raise Outage(f"{self._shown} does not answer as a registry does (HTTP {status}). Check it, and registry.url.")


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
