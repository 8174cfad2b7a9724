"""The console over HTTP: its guards, its actions on groups, and what it shows in an outage."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.console import console, field, words
from tests.support.pipeline import eventually
from tieout.console.options import Options
from tieout.model.errors import ConfigError
from tieout.stack.local import free_port

HANDLERS = """
@app.on("order", "Paid")
def credit(event, tx):
    tx.execute("insert into done values (%s, %s)", [event.key, int(event.payload["amount"])])
"""
TOKEN = "a-token-of-the-test's-own"


@pytest.fixture
def parked(p, direct):
    """Letters 1 to 3 share a cause, and 4 waits behind 1. Letter 5 has another cause."""

    @direct.app.on("order", "Paid")
    def credit(event, tx):
        int(event.payload["amount"])

    p.target("create table done (key text, amount int)")
    direct.setup()
    p.configure(top='owner = "billing"', handlers=HANDLERS)
    ids = p.emit(
        *(("order", key, "Paid", {"amount": "1.5"}) for key in ("a", "<b>&", "c")),
        ("order", "a", "Paid", {"amount": 2}),
        ("order", "e", "Paid", {"note": conninfo_to_dict(p.target.dsn)["password"]}),
    )
    direct.apply()
    return ids


def test_groups_are_previewed_and_only_what_was_previewed_is_touched(p, direct, parked):
    ((cause,),) = p.target(f"select cause from {p.state}.held where id = 1")
    group = {"state": "dead", "stream": "aggregate order", "cause": cause}
    p.target(f"update {p.state}.held set trace_id = 'abc123' where id = 1")
    with console(p, "--traces", "https://jaeger.example/trace/") as served:
        pages = "".join(page.text for page in served.crawl().values())
        assert conninfo_to_dict(p.target.dsn)["password"] not in pages
        assert "<b>&" not in pages
        assert "&lt;b&gt;&amp;" in pages
        assert 'href="https://jaeger.example/trace/abc123"' in pages
        assert all(part in served.read("/letters/1") for part in ("Traceback", "Waiting behind it", "#4", "billing"))
        assert "waits behind letter 1" in served.read("/letters/4")
        assert "Members to set" in served.read("/letters/edit", id=5)  # its masked secret could be saved as ***
        assert "#3" in served.read("/search", q=str(parked[2]))

        review = served.get("/letters/replay", **group)
        assert all(part in words(review) for part in ("Replay 3 dead letters", "1 message waiting behind"))
        group["upto"] = field(review, "upto")
        p.emit(("order", "late", "Paid", {"amount": "1.5"}))
        direct.apply()

        refused = served.post("/letters/edit", text='{"amount": ', step="save", **group)
        assert (refused.status_code, '{"amount":' in words(refused)) == (400, True)
        assert '+ "amount": "7.5"' in words(served.post("/letters/edit", text='{"amount": "7.5"}', **group))
        assert p.target(f"select from {p.state}.held_trail") == []
        assert "Edited 3" in words(served.post("/letters/edit", text='{"amount": "7.5"}', step="save", **group))
        assert "but 2 failed or must still wait" in words(served.post("/letters/replay", id=1))

        p.configure(top='owner = "billing"', handlers=HANDLERS.replace("int(", "float("))
        assert "Replayed 3 messages." in words(served.post("/letters/replay", id=[1, 2, 3]))
        assert p.target("select * from done") == [("a", 8), ("<b>&", 8), ("c", 8), ("a", 2)]
        assert "has been handled" in served.read("/search", q=str(parked[0]))

        assert served.post("/letters/discard", all=1, upto=5, reason=" ").status_code == 400
        assert "Discarded 1 message." in words(served.post("/letters/discard", all=1, upto=5, reason="a test order"))
        assert p.held() == [("dead", "late")]
        assert "a test order" in served.read("/letters/5", 404)
        assert "was discarded" in served.read("/search", q=str(parked[4]))

        p.configure(top='owner = "others"')
        assert "Restart the console" in words(served.post("/letters/discard", all=1, reason="x"))
        assert p.held() == [("dead", "late")]
        for path in ("/letters/replay", "/letters/replay?id=x", "/search?q=%00", "/reconciliation/table?table=no"):
            served.get(path, 400)


def test_nothing_is_seen_without_a_login_or_changed_from_elsewhere(p, parked):
    arguments = ("--read-only", "--url", "http://ops.example")
    with console(p, *arguments, env={"TIEOUT_CONSOLE_TOKEN": TOKEN}, sign_in=False) as served:
        assert served.get("/letters/1").url.path == "/login"
        assert served.sign_in(TOKEN[:-1]).status_code == 401
        assert served.post("/letters/replay", all=1).url.path == "/login"
        for host, status in (("ops.example:443", 200), ("localhost", 200), ("ops.example.net", 400)):
            assert served.http.get(f"{served.origin}/healthz", headers={"Host": host}).status_code == status
        assert served.post(f"{served.origin}/login", token=TOKEN, csrf_token="").status_code == 400

        form = {"csrf_token": served.csrf, "token": TOKEN}
        entry = served.http.post(f"{served.origin}/login?next=//localhost:1", data=form, follow_redirects=False)
        assert entry.headers["Location"] == "/"
        assert "HttpOnly" in entry.headers["Set-Cookie"]
        letter = served.get("/letters/1")
        assert "default-src 'none'" in letter.headers["Content-Security-Policy"]
        assert "Replay" not in words(letter)
        served.csrf = field(letter, "csrf_token")
        for path in ("/letters/replay", "/letters/discard", "/letters/edit", "/reconciliation/repair"):
            assert served.post(path, all=1, reason="x").status_code == 403
        assert len(p.held()) == 5

        assert served.post(f"{served.origin}/logout", csrf_token="stale").status_code == 400
        copied = dict(served.http.cookies)
        served.post(f"{served.origin}/logout")
        served.http.cookies = copied
        assert served.get("/letters/1").url.path == "/login"
    assert TOKEN not in served.log.read_text()

    with console(p, "--url", "https://ops.example/tieout", sign_in=False) as served:
        login = served.http.get(f"{served.origin}/tieout/{p.name}/letters", headers={"Host": "ops.example"})
        assert (login.url.path, login.url.params["next"]) == ("/tieout/login", f"/{p.name}/letters")
        assert all(part in login.headers["Set-Cookie"] for part in ("Secure", "Path=/tieout"))
        assert 'href="/tieout/-/console.css"' in login.text


def test_it_opens_with_kafka_and_the_source_away(p, parked):
    nowhere = f"127.0.0.1:{free_port()}"
    away = {"TIEOUT_KAFKA": nowhere, "TIEOUT_SOURCE_DSN": f"postgresql://u:source-secret@{nowhere}/erp"}
    with console(p, env=away) as served:
        assert "ValueError" in served.read("/letters")
        eventually(lambda: "no answer from the source or Kafka" in served.read("/"))
        assert "Cannot connect to the source" in served.read("/reconciliation/row", 503, table="t", key=1)
        assert "source-secret" not in "".join(page.text for page in served.crawl().values())


def test_a_pipeline_with_no_stream_is_repaired_and_put_back(p):
    table = "create table t (org int, code text, n int, primary key (org, code))"
    p.source(f"{table}; insert into t values (1, 'a/b?', 1), (2, 'c', 2)")
    p.target(f"{table}; insert into t values (1, 'a/b?', 9), (2, 'c', 2)")
    p.configure('[reconcile]\nsettle = "1ms"', stream="")
    with console(p) as served:
        assert "Nothing has been reconciled yet" in served.read("/reconciliation")
        assert "1 table repaired" in words(served.post("/reconciliation/repair"))
        p.assert_agrees("t")
        assert any("/row?" in address for address in served.crawl())
        assert "present" in served.read("/search", q="1, a/b?")
        assert "Nothing was found" in served.read("/search", q="x, y")
        assert "1 row put back" in words(served.post("/reconciliation/undo", run=1))
        assert p.target.one("select n from t where org = 1") == 9


@pytest.mark.parametrize(
    ("token", "url", "traces", "named"),
    [
        ("short", None, "http://jaeger/", "TIEOUT_CONSOLE_TOKEN"),
        (TOKEN, "ops.example", "http://jaeger/", "--url"),
        (TOKEN, None, "javascript:alert(1)", "--traces"),
    ],
)
def test_unsafe_options_are_refused(tmp_path, token, url, traces, named):
    with pytest.raises(ConfigError, match=named):
        Options(tmp_path, ("127.0.0.1", 1), token, False, url, traces)
