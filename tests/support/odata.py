"""A small OData service over HTTP, with its rows in memory and the habits of real ones to choose from."""

import base64
import contextlib
import json
import operator
import re
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlencode, urlsplit
from uuid import UUID

import msgspec
import pytest

_encode = msgspec.json.Encoder(decimal_format="number").encode
_TOKEN = re.compile(r"\s*([\w.]*'(?:[^']|'')*'|[()]|[^\s()']+)")
_OPERATORS = {name: getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Type -> what reads its text, and how a literal is written in version 4 and before it.
_LITERALS = {
    "String": (lambda text: text.replace("''", "'"), r"'(.*)'", r"'(.*)'"),
    "Boolean": (lambda text: text == "true", r"(true|false)", r"(true|false)"),
    "Int32": (int, r"(-?\d{1,10})", r"(-?\d{1,10})"),
    "Int64": (int, r"(-?\d+)", r"(-?\d+)L"),
    "Decimal": (Decimal, r"(-?[\d.]+)", r"(-?[\d.]+)M"),
    "Guid": (UUID, r"([\da-f-]{36})", r"guid'(.{36})'"),
    "Date": (date.fromisoformat, r"([\d-]{10})", "never"),
    "DateTime": (datetime.fromisoformat, "never", r"datetime'([\d-]+T[\d:.]+)'"),
    "DateTimeOffset": (datetime.fromisoformat, r"(.+T.+(?:Z|[+-]\d\d:\d\d))", r"datetimeoffset'(.+T.+)'"),
}


class Problem(Exception):
    pass


class Entities:
    """An entity set. `columns` has each property's Edm type, and `rows` each row under the tuple of its key."""

    def __init__(self, service, columns, key):
        self.service, self.columns, self.key, self.rows = service, columns, key, {}

    def put(self, **values):
        """Insert or edit a row, and stamp its `updated_at` unless that is given."""
        key, now = tuple(values[name] for name in self.key), self.service.now()
        kind = self.columns.get("updated_at")
        stamp = {"updated_at": now.replace(tzinfo=None) if kind == "DateTime" else now} if kind else {}
        with self.service.lock:
            self.rows[key] = self.rows.get(key, dict.fromkeys(self.columns)) | stamp | values

    def delete(self, *key):
        with self.service.lock:
            del self.rows[key]


class Service:
    """Set its attributes to change its habits. `requests` has the method, decoded path and headers of each request."""

    def __init__(self, version=4):
        self.version = version  # 2 answers as SAP does, and 3 as 1C does
        self.cap = None  # the most rows in an answer
        self.links = True  # whether a capped answer has a next link, which counts rows off
        self.ignores, self.refuses = set(), set()  # options such as "$filter"; also "gt" and "$metadata" in `refuses`
        self.authorization = None
        self.skew = timedelta()
        self.intercept = None  # given the decoded path, it may return (status, headers, body) to answer with
        self.sets, self.requests, self.lock = {}, [], threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/odata"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def now(self):
        return datetime.now(UTC) + self.skew

    def add(self, name, columns, key=("id",)):
        self.sets[name] = Entities(self, columns, key)
        return self.sets[name]

    def answer(self, method, target, headers, body):
        self.requests.append((method, unquote(target), headers))
        if self.intercept and (found := self.intercept(unquote(target))):
            return found
        try:
            if self.authorization and headers.get("Authorization") != self.authorization:
                raise Problem(401, "Who is that?")
            with self.lock:
                return self._route(method, urlsplit(target), body)
        except Problem as problem:
            status, text = problem.args
            message = text if self.version == 4 else {"lang": "en", "value": text}
            return status, {}, _encode({"odata.error" if self.version == 3 else "error": {"message": message}})

    def _route(self, method, parts, body):
        options = dict(map(unquote, pair.split("=", 1)) for pair in parts.query.split("&") if pair)
        name, _, key = unquote(parts.path).removeprefix("/odata/").partition("(")
        if name == "$metadata" and name not in self.refuses:
            return 200, {"Content-Type": "application/xml"}, self._metadata().encode()
        if name not in self.sets:
            raise Problem(404, f"There is no {name}")
        entities = self.sets[name]
        if method == "GET" and not key:
            return 200, {}, _encode(self._page(name, entities, options))
        given = msgspec.json.Decoder(float_hook=Decimal).decode(body or b"{}")
        values = {column: self._value(entities, column, value) for column, value in given.items()}
        values.pop("updated_at", None)
        if method == "POST":
            found = tuple(values.get(column) for column in entities.key)
            if None in found or found in entities.rows:
                raise Problem(400 if None in found else 409, "The key is missing or taken")
        else:
            texts = re.findall(r"(?:\w+=)?(\w*'(?:[^']|'')*'|[^,]+)", key[:-1])
            found = tuple(self._literal(entities.columns[c], t) for c, t in zip(entities.key, texts, strict=True))
            if found not in entities.rows:
                raise Problem(404, "There is no such row")
        if method == "DELETE":
            entities.delete(*found)
        elif method != "GET":
            entities.put(**values | dict(zip(entities.key, found, strict=True)))
        if method not in ("GET", "POST"):
            return 204, {}, b""
        entity = self._entity(entities, entities.rows[found], entities.columns)
        return 201 if method == "POST" else 200, {}, _encode({"d": entity} if self.version == 2 else entity)

    def _metadata(self):
        types = sets = ""
        for name, entities in self.sets.items():
            key = "".join(f'<PropertyRef Name="{column}"/>' for column in entities.key)
            properties = "".join(f'<Property Name="{c}" Type="Edm.{type}"/>' for c, type in entities.columns.items())
            types += f'<EntityType Name="{name}Type"><Key>{key}</Key>{properties}</EntityType>'
            sets += f'<EntitySet Name="{name}" EntityType="Erp.{name}Type"/>'
        edmx, edm = "docs.oasis-open.org/odata/ns/edmx", "docs.oasis-open.org/odata/ns/edm"
        if self.version < 4:
            edmx, edm = "schemas.microsoft.com/ado/2007/06/edmx", "schemas.microsoft.com/ado/2008/09/edm"
        return (
            f'<x:Edmx xmlns:x="http://{edmx}" Version="{4 if self.version == 4 else 1}.0"><x:DataServices>'
            f'<Schema xmlns="http://{edm}" Namespace="Erp">{types}<EntityContainer Name="All">{sets}</EntityContainer>'
            "</Schema></x:DataServices></x:Edmx>"
        )

    def _page(self, name, entities, asked):
        counting = "$count" if self.version == 4 else "$inlinecount"
        known = {"$filter", "$orderby", "$select", "$top", "$skip", "$format", counting} - self.refuses
        if unknown := [option for option in asked if option.startswith("$") and option not in known]:
            raise Problem(400, f"{unknown[0]} is not supported")
        options = {option: value for option, value in asked.items() if option not in self.ignores}
        rows = list(entities.rows.values())
        if "$filter" in options:
            rows = list(filter(self._either(entities, _TOKEN.findall(options["$filter"])[::-1]), rows))
        for term in filter(None, options.get("$orderby", "").split(",")[::-1]):
            column = term.split()[0]
            rows.sort(key=lambda row, c=column: (row[c] is not None, row[c]), reverse=term.endswith(" desc"))
        skip, top = int(options.get("$skip", 0)), int(options.get("$top", len(rows)))
        wanted = rows[skip : skip + top]
        sent = wanted[: self.cap]
        columns = options["$select"].split(",") if "$select" in options else entities.columns
        if unknown := set(columns) - set(entities.columns):
            raise Problem(400, f"There is no property {unknown.pop()}")
        prefix = {2: "__", 3: "odata.", 4: "@odata."}[self.version]
        page = {"results" if self.version == 2 else "value": [self._entity(entities, row, columns) for row in sent]}
        if counting in options:
            page[f"{prefix}count"] = len(rows) if self.version == 4 else str(len(rows))
        if self.links and len(sent) < len(wanted):
            rest = urlencode(asked | {"$skip": skip + len(sent), "$top": top - len(sent)}, quote_via=quote)
            link = f"{self.url}/{quote(name)}?{rest}"
            page["__next" if self.version == 2 else f"{prefix}nextLink"] = link
        context = f"{prefix}{'context' if self.version == 4 else 'metadata'}"
        return {"d": page} if self.version == 2 else {context: f"{self.url}/$metadata#{name}"} | page

    def _either(self, entities, tokens, word="or"):
        """Reads a $filter from `tokens`, last first."""
        parts = []
        while not parts or (tokens and tokens[-1] == word and tokens.pop()):
            parts.append(self._either(entities, tokens, "and") if word == "or" else self._term(entities, tokens))
        return lambda row: (any if word == "or" else all)(part(row) for part in parts)

    def _term(self, entities, tokens):
        if (column := tokens.pop()) == "(":
            inner = self._either(entities, tokens)
            tokens.pop()
            return inner
        comparison, text = tokens.pop(), tokens.pop()
        if comparison in self.refuses or column not in entities.columns:
            raise Problem(400, f"{column} {comparison} is not supported")
        value, compare = self._literal(entities.columns[column], text), _OPERATORS[comparison]
        return lambda row: (row[column] is not None or comparison in ("eq", "ne")) and compare(row[column], value)

    def _literal(self, kind, text):
        read, *forms = _LITERALS[kind]
        if text != "null" and not (found := re.fullmatch(forms[self.version < 4], text, re.DOTALL)):
            raise Problem(400, f"{text} is no literal of Edm.{kind}")
        return None if text == "null" else read(found[1])

    def _value(self, entities, column, value):
        if column not in entities.columns:
            raise Problem(400, f"There is no property {column}")
        kind = entities.columns[column]
        if value is None or kind == "String" or kind not in _LITERALS:
            return value
        try:
            return _LITERALS[kind][0](json.dumps(value) if isinstance(value, bool) else str(value))
        except (ValueError, ArithmeticError):
            raise Problem(400, f"{column} is no Edm.{kind}") from None

    def _entity(self, entities, row, columns):
        entity = {"__metadata": {"uri": self.url}} if self.version == 2 else {}
        for column in columns:
            value = row[column]
            if isinstance(value, bytes):
                value = (base64.urlsafe_b64encode if self.version == 4 else base64.b64encode)(value).decode()
            elif self.version == 2 and isinstance(value, datetime):
                ticks = (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
                value = f"/Date({ticks}{'+0000' if value.tzinfo else ''})/"
            elif self.version < 4 and value is not None and entities.columns[column] in ("Int64", "Decimal"):
                value = str(value)
            entity[column] = value
        return entity


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _serve(self):
        service, sent = self.server.service, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, given, body = service.answer(self.command, self.path, self.headers, sent)
        usual = {"Date": format_datetime(service.now(), usegmt=True), "Content-Type": "application/json"}
        self.send_response_only(status)
        for name, value in (usual | {"Content-Length": len(body)} | given).items():
            if value is not None:
                self.send_header(name, str(value))
        self.close_connection = "Content-Length" in given
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve


@pytest.fixture
def odata():
    with contextlib.closing(Service()) as service:
        yield service
