"""OData, against a local service with the habits of real ones."""

import contextlib
import itertools
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest
import tenacity

from tests.support.odata import Service
from tieout import config
from tieout.capture.poll.odata import http as odata_http
from tieout.capture.poll.odata.model import parse, reader
from tieout.capture.poll.odata.source import ODataSource
from tieout.config import file
from tieout.config.kinds import PollSettings
from tieout.model.errors import ConfigError, Outage, TieoutError, redact

AWKWARD = ["", "O'Neil", "a&b=c+d#e%20?", "x' or id ne '", "Счёт (1)", "z"]


@pytest.fixture
def opened(odata):
    """Opens a source as tieout does."""
    with contextlib.ExitStack() as stack:

        def open(name="Docs", service=None, **settings):
            given = config.OData(**{"url": odata.url, "rate": 1e6, "page_size": 20} | (service or {}))
            source = stack.enter_context(
                contextlib.closing(ODataSource(name, PollSettings("odata", **settings), given))
            )
            source.types, source.key = source.describe()
            return source

        yield open


@pytest.fixture
def docs(odata):
    entities = odata.add("Docs", {"id": "Int64", "note": "String", "updated_at": "DateTimeOffset"})
    for id in range(45):
        entities.put(id=id * 7 % 45, updated_at=datetime(2020, 1, 1, tzinfo=UTC))
    return entities


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client waits for its turn. They pass at once, as do the pauses between tries."""
    slept = []
    monkeypatch.setattr(odata_http, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    monkeypatch.setattr(odata_http, "_turns", {})
    monkeypatch.setattr(tenacity, "wait_random_exponential", lambda **_: tenacity.wait_none())
    return slept


def ids(rows):
    return sorted(int(row["id"]) for row in rows)


def polled(source):
    pages = list(source.poll(source.cursor))
    source.cursor = pages[-1].cursor
    return ids(row for page in pages for row in page.rows)


def later(path):
    """Whether it asks for a page of whole rows other than the first."""
    return "note" in path and (" gt " in path or "$skip" in path)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_values_are_exact_and_any_key_can_be_paged_and_fetched(odata, opened, version):
    odata.version, odata.cap = version, 4
    stamp = datetime(1969, 12, 31, 23, 59, 59, 5000, tzinfo=None if version < 4 else UTC)
    values = {
        "n": ("Int64", 9_100_000_000_000_001, "9100000000000001"),
        "amount": ("Decimal", Decimal("12345678901234567890.123456780"), "12345678901234567890.123456780"),
        "ref": ("Guid", UUID(int=255), "00000000-0000-0000-0000-0000000000ff"),
        "at": ("DateTime" if version < 4 else "DateTimeOffset", stamp, f"{stamp}".replace("+00:00", "+00")),
        "ok": ("Boolean", False, "f"),
        "raw": ("Binary", b"\xfb\xff", "\\xfbff"),
        "ratio": ("Double", "-INF", "-Infinity"),
        "none": ("Int32", None, None),
    }
    columns = {"id": "String", "secret": "String"} | {name: kind for name, (kind, *_) in values.items()}
    entities = odata.add("Счета", columns, key=("n", "amount", "ref", "at", "id"))
    for id in AWKWARD:
        entities.put(id=id, secret="s", **{name: value for name, (_, value, _) in values.items()})
    source = opened("bills", entity="Счета", exclude=("secret",), service={"url": f"{odata.url}/?sap-client=100"})
    rows = list(source.scan())
    assert rows == [{"id": id} | {name: text for name, (*_, text) in values.items()} for id in sorted(AWKWARD)]
    assert " gt " in odata.requests[-1][1]
    keys = [tuple(row[name] for name in source.key) for row in rows]
    assert list(source.fetch([*keys[1:], ("1 or true", *keys[0][1:])])) == rows[1:]
    assert all("sap-client=100" in path and "secret" not in path for _, path, _ in odata.requests)


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("DateTimeOffset", "/Date(3600000+0060)/", "1970-01-01 00:00:00+00"),
        ("DateTimeOffset", "2024-02-29T12:00:00.1234567+05:30", "2024-02-29 12:00:00.1234567+05:30"),
        ("DateTime", "/Date(253402214400000)/", "9999-12-31 00:00:00"),
        ("Duration", "-P1DT2.5S", "P-1DT-2.5S"),
        ("Decimal", Decimal("1e999999"), "1E+999999"),
        ("Json", {"__metadata": {}, "a": [Decimal("0.10")], "a@odata.type": "x"}, '{"a":[0.10]}'),
        ("Json", "text", '"text"'),
    ],
)
def test_a_value_becomes_what_postgres_reads(kind, value, text):
    assert reader(kind)(value) == text


HABITS = [
    {},
    {"cap": 7},
    {"cap": 1, "links": False},
    {"cap": 7, "links": False, "refuses": {"gt"}},
    {"cap": 7, "links": False, "ignores": {"$filter"}, "refuses": {"$count", "$inlinecount"}},
    {"cap": 7, "links": False, "ignores": {"$orderby"}},
    {"cap": 7, "refuses": {"$orderby"}},
    {"ignores": {"$top", "$skip", "$filter"}},
]


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize("habits", HABITS, ids="-".join)
def test_every_row_arrives_however_the_service_pages(odata, docs, opened, habits, version):
    vars(odata).update(habits, version=version)
    source = opened()
    assert ids(source.scan()) == list(range(45))
    assert ids(source.fetch([("44",), ("3",), ("99",)])) == [3, 44]
    for left in (1, 0):
        docs.rows = dict(list(docs.rows.items())[:left])
        assert ids(opened().scan()) == [0][:left]


def test_a_service_that_pages_only_by_its_own_tokens_is_followed(odata, docs, opened):
    odata.cap, odata.refuses = 7, {"gt"}
    route = odata._route

    def by_token(method, parts, body):
        if "$skip=" in parts.query:
            return 501, {}, b""
        status, headers, page = route(method, parts._replace(query=parts.query.replace("$skiptoken", "$skip")), body)
        return status, headers, page.replace(b"%24skip", b"$skiptoken").replace(f"{odata.url}/".encode(), b"")

    odata._route = by_token
    source = opened()
    assert ids(source.scan()) == list(range(45))
    odata.intercept = lambda path: "$skiptoken=7" in path and docs.delete(0)
    with pytest.raises(Outage, match="changed while it was read"):
        list(source.scan())


@pytest.mark.parametrize(("refuses", "deleted"), [((), 5), (("gt",), 1), (("gt",), 5)])
def test_deletes_during_a_scan_hide_no_other_row(odata, docs, opened, refuses, deleted):
    odata.refuses = set(refuses)
    rows = iter(opened().scan())
    first = next(rows)
    for id in range(deleted):
        docs.delete(id)
    with pytest.raises(Outage, match="changed while") if refuses and deleted > 1 else contextlib.nullcontext():
        assert ids([first, *rows]) == list(range(45))


@pytest.mark.parametrize(("refuses", "said"), [({"$count"}, "nothing shows where it ends"), (set(), "holds rows back")])
def test_a_cap_with_no_way_past_it_is_not_the_end(odata, docs, opened, refuses, said):
    vars(odata).update(cap=7, links=False, ignores={"$skip", "$filter"}, refuses=refuses)
    with pytest.raises(TieoutError, match=said):
        list(opened().scan())


def page(**fields):
    return 200, {}, json.dumps({"value": []} | fields).encode()


@pytest.mark.parametrize(
    ("answer", "error", "said"),
    [
        ((500, {}, b""), Outage, "HTTP 500"),
        ((204, {}, b""), Outage, "HTTP 204"),
        ((404, {}, b'{"error": {"message": "Gone away"}}'), TieoutError, "HTTP 404 for Docs: 'Gone away'"),
        ((200, {"Content-Type": "text/html"}, b"<html>Sign in"), Outage, "no whole page of rows .text/html"),
        ((200, {}, b'{"value": [{"id": 1}'), Outage, "no whole page"),
        ((200, {"Content-Length": 99}, b'{"value": []}'), Outage, "no whole answer"),
        ((200, {}, b"{}"), Outage, "no whole page"),
        ((200, {}, b"[" * 100_000), Outage, "no whole page"),
        ((200, {}, b" " * 200_001), TieoutError, "Lower odata.page_size"),
        ((302, {"Location": "Docs?note&$skip"}, b""), Outage, "redirects without end"),
        (page(error={"message": "Timed out"}), Outage, "no whole page"),
        (page(value=[{"id": 50}]), TieoutError, "has no note"),
        (page(value=[{"id": None}]), TieoutError, "never null"),
        (page(value=[{"id": 50, "note": "", "updated_at": 5}]), TieoutError, "not of its type"),
        (page(value=[{"id": 50, "note": "", "updated_at": None}]), TieoutError, "the same page again"),
        (page(**{"@odata.nextLink": "Docs?note&$skip"}), TieoutError, "in a circle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_page_is_never_read_as_missing_rows(odata, docs, opened, waits, monkeypatch, answer, error, said):
    monkeypatch.setattr(odata_http, "LARGEST_ANSWER", 200_000)
    odata.intercept = lambda path: later(path) and answer
    with pytest.raises(error, match=said):
        list(opened().scan())


def test_credentials_go_to_no_other_address(odata, docs, opened):
    odata.authorization = "Basic bWU6cMOkc3M="
    with pytest.raises(Outage, match="HTTP 401"):
        opened()
    source = opened(service={"user": "me", "password": "päss", "headers": {"X-Tenant": "7"}})
    assert odata.requests[-1][2]["X-Tenant"] == "7"
    with contextlib.closing(Service()) as other:
        for url in (other.url, odata.url.replace("http", "https"), odata.url.replace("127.0.0.1", "localhost")):
            for answer in ((307, {"Location": f"{url}/Docs"}, b""), page(**{"@odata.nextLink": f"{url}/Docs"})):
                odata.intercept = lambda path, answer=answer: later(path) and answer
                with pytest.raises(ConfigError, match="gets no credentials"):
                    list(source.scan())
        assert not other.requests
    odata.intercept = lambda path: "/old/" in path and (301, {"Location": "/odata/$metadata"}, b"")
    assert opened(service={"url": f"{odata.url}/old", "user": "me", "password": "päss"}).key == ("id",)


def test_the_rate_and_retry_after_are_obeyed_by_all_tables(odata, docs, opened, waits):
    source, other = opened(service={"rate": 4}), opened(service={"rate": 4})
    assert waits == [0, 0.25]
    dated = {"Date": "Fri, 01 Jan 2021 00:00:00 GMT", "Retry-After": "Fri, 01 Jan 2021 00:00:09 GMT"}
    answers = [(429, {"Retry-After": "7"}, b""), (503, dated, b""), (502, {}, b"")]
    odata.intercept = lambda path: later(path) and answers and answers.pop(0)
    assert len(list(source.scan())) == 45
    assert [wait for wait in waits if wait > 0.25] == [7, 9]
    answers.append((429, {"Retry-After": "600"}, b""))
    for table in (source, other):
        with pytest.raises(Outage, match="stay away for 600 s"):
            list(table.scan())


@pytest.mark.parametrize(("version", "kind"), [(2, "DateTime"), (2, "DateTimeOffset"), (4, "DateTimeOffset")])
def test_a_poll_goes_by_the_services_clock_and_resumes_inside_a_tie(odata, opened, version, kind):
    odata.version, odata.skew = version, timedelta(hours=-3)
    docs = odata.add("Docs", {"id": "Int32", "updated_at": kind})
    docs.put(id=0)
    odata.skew += timedelta(minutes=6)
    source = opened(cursor="updated_at", timezone="UTC")
    assert (polled(source), polled(source)) == ([0], [])
    for id in range(1, 31):
        docs.put(id=id, updated_at=docs.rows[0,]["updated_at"] + timedelta(minutes=4, microseconds=999))
    docs.put(id=31, updated_at=None)
    source.cursor = next(source.poll(source.cursor)).cursor
    pages = list(source.poll(source.cursor))
    assert ids([row for page in pages for row in page.rows][:11]) == list(range(21, 32))  # and then it polls afresh
    source.cursor = pages[-1].cursor
    odata.intercept = lambda _: (200, {"Date": None}, b'{"value": []}')
    with pytest.raises(ConfigError, match="no Date header"):
        polled(source)


def test_a_numbered_change_set_brings_edits_and_deletes(odata, docs, opened):
    log, numbers = odata.add("Log", {"n": "Int32", "id": "Int64"}, key=("n",)), itertools.count()
    source = opened(cursor="n", changes="Log")
    assert len(polled(source)) == 45
    docs.delete(5)
    for id in (5, 6, 6):
        log.put(n=next(numbers), id=id)
    found = next(source.poll(source.cursor))
    assert (ids(found.rows), ids(found.gone), source.highest()) == ([6], [5], 2)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_without_metadata_the_table_says_its_types_and_key(odata, docs, opened, version):
    odata.version, odata.refuses = version, {"$metadata"}
    with pytest.raises(ConfigError, match="give the table `types` and `key`"):
        opened()
    source = opened(key=("id",), types={"id": "bigint", "updated_at": "timestamptz"})
    assert list(source.fetch([("7",)])) == [{"id": "7", "updated_at": "2020-01-01 00:00:00+00"}]


def test_metadata_is_read_through_aliases_and_base_types_and_declares_no_entities():
    document = """<Edmx Version="4.01"><DataServices><Schema Namespace="My.Erp" Alias="e">
        <EnumType Name="State"/><TypeDefinition Name="Money" UnderlyingType="Edm.Decimal"/><ComplexType Name="Place"/>
        <EntityType Name="Base"><Key><PropertyRef Name="id"/></Key><Property Name="id" Type="Edm.Guid"/></EntityType>
        <EntityType Name="Doc" BaseType="e.Base"><Property Name="state" Type="e.State"/>
          <Property Name="sum" Type="My.Erp.Money"/><Property Name="to" Type="e.Place"/><NavigationProperty Name="n"/>
          <Property Name="tags" Type="Collection(Edm.String)"/><Property Name="scan" Type="Edm.Stream"/></EntityType>
        <EntityContainer><EntitySet Name="Docs" EntityType="My.Erp.Doc"/></EntityContainer>
        </Schema></DataServices></Edmx>"""
    model = parse(document.encode(), "Docs")
    assert model.kinds == {"id": "Guid", "state": "e.State", "sum": "Decimal", "to": "Json", "tags": "Json"}
    assert model.modern and model.key == ["id"]
    with pytest.raises(ConfigError, match="Did you mean 'Docs'"):
        parse(document.encode(), "docs")
    declaring = f'<!DOCTYPE Edmx [<!ENTITY a "b">]>{document}'
    for bad in (declaring.encode(), declaring.encode("utf-16"), b"<html/>", document[:200].encode()):
        with pytest.raises(Outage, match="cannot be read"):
            parse(bad, "Docs")


def test_the_section_is_checked_and_its_secrets_are_hidden():
    def parsed(**section):
        rest = {"name": "n", "source": {"dsn": ""}, "target": {"dsn": ""}}
        return file.parse(rest | {"odata": {"url": "http://127.0.0.1/o"} | section}, Path()).odata

    basic = parsed(user="me", password="open sesame", headers={"APIKey": "k-123", "Accept-Language": "en-GB"})
    assert parsed(token="t0ken!", url="http://127.0.0.1/o?sig=s1gn").authorization == "Bearer t0ken!"
    assert redact(f"open sesame {basic.authorization} k-123 t0ken! s1gn en-GB") == "*** Basic *** *** *** *** en-GB"
    for section in ({"url": "http://me:sesame2@127.0.0.1/"}, {"token": "sesame2\nX: y"}, {"password": "sesame2"}):
        with pytest.raises(ConfigError, match=r"In \[odata\]") as raised:
            parsed(**section)
        assert "sesame2" not in str(raised.value)
