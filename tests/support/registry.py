"""A schema registry stand-in that follows Confluent's published API, and Avro written by Confluent's own client."""

import base64
import contextlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import SerializationContext

from tieout.model.messages import StoredRecord


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.registry.answer(urlsplit(self.path).path, self.headers["Authorization"], body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class StandIn:
    """`url` has the credentials. `stop` and `start` make an outage; so does setting `failing` to an HTTP status."""

    user, password = "tieout", "s3cret/of-registry"

    def __init__(self):
        self.port, self.failing, self.requests = 0, None, []
        self._schemas, self._subjects, self._serializers, self._server = [], {}, {}, None

    @property
    def url(self):
        return f"http://{self.user}:{self.password.replace('/', '%2F')}@127.0.0.1:{self.port}"

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.registry, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def client(self):
        login = f"{self.user}:{self.password}"
        return SchemaRegistryClient({"url": f"http://127.0.0.1:{self.port}", "basic.auth.user.info": login})

    def serialize(self, topic, schema, datum, *, field="value", headers=None):
        """What AvroSerializer writes. Given a list of `headers`, it puts the schema's id there."""
        known = (json.dumps(schema), headers is not None)
        if known not in self._serializers:
            settings = {"subject.name.strategy.type": "TOPIC"}
            if headers is not None:
                settings["schema.id.serializer"] = header_schema_id_serializer
            self._serializers[known] = AvroSerializer(self.client(), known[0], conf=settings)
        return self._serializers[known](datum, SerializationContext(topic, field, headers))

    def answer(self, path, authorization, body):
        self.requests.append(path)
        if self.failing:
            return self.failing, {"error_code": self.failing, "message": "Failing"}
        if authorization != "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode():
            return 401, {"error_code": 401, "message": "Unauthorized"}
        if body and (found := re.fullmatch(r"/subjects/([^/]+)/versions", path)):
            return self._register(unquote(found[1]), json.loads(body))
        if found := re.fullmatch(r"/subjects/([^/]+)/versions/(\d+)", path):
            matches = self._subjects.get(unquote(found[1]), [])[int(found[2]) - 1 :]
        elif found := re.fullmatch(r"/schemas/(id|guid)s/([^/]+)", path):
            matches = [entry for entry in self._schemas if str(entry[found[1]]) == found[2]]
        else:
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        return (200, matches[0]) if matches else (404, {"error_code": 40403, "message": "Schema not found"})

    def _register(self, subject, request):
        try:
            request.get("schemaType", "AVRO") != "AVRO" or json.loads(request["schema"])
        except ValueError:
            return 422, {"error_code": 42201, "message": "Invalid schema"}
        entry = next((entry for entry in self._schemas if entry["schema"] == request["schema"]), None)
        if entry is None:
            entry = request | {"id": len(self._schemas) + 1, "guid": str(uuid.uuid4())}
            self._schemas.append(entry)
        versions = self._subjects.setdefault(subject, [])
        if entry not in versions:
            versions.append(entry)
        return 200, entry | {"subject": subject, "version": versions.index(entry) + 1}


@contextlib.contextmanager
def running():
    registry = StandIn()
    registry.start()
    try:
        yield registry
    finally:
        registry.stop()


@pytest.fixture
def registry():
    with running() as made:
        yield made


def as_avro(registry, record, *, in_headers=False):
    """A record of JSON with schemas, written again in the shape that Connect's Avro converters give it."""
    headers = list(record.headers() or ())
    sides = []
    for field, data in (("key", record.key()), ("value", record.value())):
        if data:
            message = json.loads(data)
            schema, datum = _schema(message["schema"], set()), _datum(message["schema"], message["payload"])
            data = registry.serialize(
                record.topic(), schema, datum, field=field, headers=headers if in_headers else None
            )
        sides.append(data)
    return StoredRecord(record.topic(), *sides, headers or None, record.partition(), record.offset())


_INTEGERS = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
_DECIMAL = "org.apache.kafka.connect.data.Decimal"


def _schema(connect, defined):
    kind, name = connect["type"], connect.get("name")
    avro = {"type": _INTEGERS.get(kind, kind)}
    if kind in ("int8", "int16"):
        avro["connect.type"] = kind
    avro |= {f"connect.{key}": connect[key] for key in ("name", "version", "parameters") if key in connect}
    if name == _DECIMAL and int(connect["parameters"]["scale"]) >= 0:
        precision = int(connect["parameters"].get("connect.decimal.precision", 64))
        avro |= {"logicalType": "decimal", "scale": int(connect["parameters"]["scale"]), "precision": precision}
    if kind == "array":
        avro["items"] = _schema(connect["items"], defined)
    elif kind == "map":
        avro["values"] = _schema(connect["values"], defined)
    elif kind == "struct" and name in defined:
        avro = name
    elif kind == "struct":
        defined.add(name)
        fields = [{"name": field["field"], "type": _schema(field, defined)} for field in connect["fields"]]
        namespace, _, short = name.rpartition(".")
        avro |= {"type": "record", "name": short, "namespace": namespace, "fields": fields}
    return ["null", avro] if connect.get("optional") else avro


def _datum(connect, value):
    kind = connect["type"]
    if value is None:
        return None
    if kind == "struct":
        return {field["field"]: _datum(field, value[field["field"]]) for field in connect["fields"]}
    if kind == "array":
        return [_datum(connect["items"], item) for item in value]
    if kind == "bytes":
        return base64.b64decode(value)
    return float(value) if kind in ("float", "double") else value
