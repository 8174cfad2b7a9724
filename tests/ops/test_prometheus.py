"""The rules and the dashboard, against promtool and against a real Prometheus that scrapes a running consumer."""

import json
import re
import shutil

import httpx
import yaml

from tests.ops.tools import DASHBOARD, OBSERVABILITY, ROOT, RULES, alerts, answers, read_yaml, rules, run, services
from tests.support.pipeline import eventually
from tests.telemetry.watched import Watched, shop
from tieout.stack.local import free_port

CONFIG = RULES.with_name("prometheus.yaml")
RULE_TESTS = RULES.with_name("rules.test.yaml")
_NOT_SERIES = re.compile(r"\b(by|without|on|ignoring|group_left|group_right) *\([^)]*\)|\[[^]]*\]|\boffset \w+")
_SELECTOR = re.compile(r"(?<![\w.])([a-z_][\w:]*+)(\{[^}]*\})?(?! *\()")


def selectors(expression):
    found = _SELECTOR.findall(_NOT_SERIES.sub("", expression))
    return {name + labels for name, labels in found if name not in ("and", "or", "unless")}


def panels():
    return [panel for panel in json.loads(DASHBOARD.read_text())["panels"] if panel["type"] != "row"]


def test_selectors_are_found_in_an_expression():
    expression = 'max by (a, b) (rate(x_total{c="d"}[5m] offset 1h)) > 1e3 unless on (a) y:z or absent(up)'
    assert selectors(expression) == {'x_total{c="d"}', "y:z", "up"}


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    run("promtool", "check", "config", CONFIG)
    run("promtool", "test", "rules", RULE_TESTS)


def test_every_alert_is_tested_both_firing_and_quiet():
    checks = [check for case in read_yaml(RULE_TESTS)["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == alerts().keys()
    assert {check["alertname"] for check in checks if not check["exp_alerts"]} == alerts().keys()


def test_every_alert_links_to_its_runbook_entry_and_no_entry_is_left_over():
    entries = re.findall(r"^### (\w+)\n\n\S", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert sorted(entries) == sorted(alerts())
    for name, alert in alerts().items():
        assert alert["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"
        assert alert["labels"]["severity"] in ("critical", "warning")


def test_grafana_is_provisioned_with_the_dashboard_and_its_data_source():
    provisioning = OBSERVABILITY / "grafana/provisioning"
    sources = read_yaml(provisioning / "datasources/tieout.yaml")["datasources"]
    assert {panel["datasource"]["uid"] for panel in panels()} <= {source["uid"] for source in sources}
    (provider,) = read_yaml(provisioning / "dashboards/tieout.yaml")["providers"]
    mounts = {volume["target"]: volume["source"] for volume in services()["grafana"]["volumes"]}
    assert mounts[provider["options"]["path"]] == str(DASHBOARD.parent)
    assert len({panel["id"] for panel in panels()}) == len(panels())


def test_every_series_that_a_rule_or_a_panel_names_exists(p, background, tmp_path):
    for db in (p.source, p.target):
        db("create table shared (id int primary key); create table polled (id int primary key)")
    sections = '[tables.shared]\nowners = { rows = "source" }\n[tables.polled]\ncapture = "poll"\ninterval = "1s"\n'
    consumer = Watched(shop(p, sections + '[reconcile]\nschedule = "3s"\nrepair = false'))
    p.target(f"insert into {p.state}.queue (sink, key, payload) values ('crm', '1', 'null')")
    config = read_yaml(CONFIG) | {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "alerting": {}}
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]  # only Compose's network has that name
    job["static_configs"] = [{"targets": [consumer.address]}]
    (tmp_path / CONFIG.name).write_text(yaml.safe_dump(config))
    shutil.copy(RULES, tmp_path)
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={CONFIG.name}", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    background("prometheus", *options, "--log.level=warn", cwd=tmp_path)

    def api(path, **parameters):
        answer = httpx.get(f"http://{address}/api/v1/{path}", params=parameters, trust_env=False)
        assert answer.is_success, f"{parameters}: {answer.text}"
        return answer.json()["data"]

    def empty(expressions):
        return sorted(query for query in expressions if not api("query", query=query)["result"])

    def raised():
        return {alert["labels"]["alertname"] for alert in api("alerts")["alerts"]} - {"TieoutUnverified"}

    consumer.ready()
    p.source("insert into items values (1, 'a')")
    p.emit(("order", 1, "Paid", {}))
    eventually(lambda: answers(f"http://{address}/-/ready"))
    queries = [
        target["expr"].replace("$pipeline", "erp").replace("$__rate_interval", "1m")
        for panel in panels()
        for target in panel["targets"]
    ]
    named = {selector for query in (*queries, *(rule["expr"] for rule in rules())) for selector in selectors(query)}
    eventually(lambda: empty(named), [])
    eventually(lambda: empty(queries), [])
    for query in (*queries, *(rule["expr"] for rule in rules())):  # a label that no series has would group nothing
        series = [found["metric"] for name in selectors(query) for found in api("query", query=name)["result"]]
        grouped = {label for labels in re.findall(r"by \(([^)]*)\)", query) for label in labels.split(", ")}
        assert grouped <= {label for labels in series for label in labels}, query
    eventually(lambda: {rule["health"] for group in api("rules")["groups"] for rule in group["rules"]}, {"ok"})
    eventually(raised, set())

    p.emit(("order", 2, "Broken", {}))
    p.target("update items set note = 'edited'")
    eventually(raised, {"TieoutDeadLetters", "TieoutDiverged", "TieoutEvidenceMissing", "TieoutNotGreen"})
    consumer.stop()
    eventually(raised, {"TieoutDown"})
