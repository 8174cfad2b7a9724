"""One side of a two-way table is an HTTP API: it is polled, and written to through a sink."""

from decimal import Decimal

from tests.support.odata import odata  # noqa: F401
from tests.support.pipeline import KAFKA, eventually
from tieout.twoway import resolution

SECTIONS = """
[odata]
url = "${API}"
[tables.invoices]
capture = "odata"
cursor = "updated_at"
interval = "100ms"
target = "bills"
columns = { tax = "vat", settled = "paid" }
owners = { source = ["vat", "updated_at"], target = ["paid"], rows = "source" }
round = { paid = 2 }
sink = "erp"
"""
HANDLERS = """
import os, httpx, msgspec
client = httpx.Client()

@app.sink("erp")
def erp(call):
    body = msgspec.json.encode(call.payload["values"])
    client.patch(f"{os.environ['API']}/invoices({call.payload['key']['id']})", content=body).raise_for_status()
"""


def test_ownership_holds_over_http_with_no_echo_and_conflicts_and_divergence_are_found(p, odata):  # noqa: F811
    api = odata.add("invoices", {"id": "Int32", "vat": "Decimal", "paid": "Decimal", "updated_at": "DateTimeOffset"})
    for id in (1, 2, 3):
        api.put(id=id, vat=Decimal(id), paid=Decimal(0))
    p.env["API"] = odata.url
    p.target(
        "create table bills (id int primary key, tax numeric(9, 2), settled numeric(9, 3), updated_at timestamptz)"
    )
    p.configure(SECTIONS, top='owner = "tests"', handlers=HANDLERS, stream=KAFKA, source=False).setup().start()

    def both():
        return [(r["vat"], r["paid"]) for r in api.rows.values()], p.target(
            "select tax, round(settled, 2) from bills order by id"
        )

    def logged():
        return {(c.side, c.key[0], c.field, c.value, c.owner_value): c.id for c in resolution.lines(p.direction)}

    def patches():
        return sum(method == "PATCH" for method, *_ in odata.requests)

    eventually(lambda: all(table.verdict == "agreed" for table in p.status().tables))
    api.put(id=1, vat=Decimal(21))
    for amount in ("5", "7.5", "10.495"):
        p.target("update bills set settled = %s where id = 1", amount)
    eventually(both, ([(21, Decimal("10.5")), (2, 0), (3, 0)],) * 2)
    assert p.json("reconcile")["tables"][0]["verdict"] == "agreed"
    assert (logged(), 1 <= (sent := patches()) <= 3) == ({}, True)

    api.put(id=2, paid=Decimal(99))
    eventually(lambda: len(logged()), 1)
    p.target("update bills set tax = 77 where id = 3")
    found = eventually(lambda: len(found := logged()) == 2 and found)
    assert sorted(found) == [("source", "2", "paid", "99", "0.000"), ("target", "3", "tax", "77.00", "3")]
    assert (both()[1][1], both()[0][2], patches()) == ((2, 0), (3, 0), sent)
    assert [one["key"] for one in p.json("reconcile", status=1)["tables"][0]["differences"]] == [["2"], ["3"]]

    theirs, ours = (found[key] for key in sorted(found))
    resolution.resolve(p.direction, [theirs], "restore", "a test")
    resolution.resolve(p.direction, [ours], "accept", "a test")
    eventually(both, ([(21, Decimal("10.5")), (2, 0), (77, 0)],) * 2)

    api.put(id=1, paid=Decimal(1), updated_at=api.rows[1,]["updated_at"].replace(year=2020))
    assert "1 repaired" in p.cli("reconcile", "--repair")
    eventually(lambda: api.rows[1,]["paid"], Decimal("10.5"))
    assert (p.json("reconcile")["tables"][0]["verdict"], logged()) == ("agreed", {})
