import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import yaml

from tests.ops.tools import OBSERVABILITY, alerts, answers, run
from tests.support.pipeline import eventually
from tieout.stack.local import free_port

RENDER = OBSERVABILITY / "alertmanager/render.sh"
TELEGRAM = {"TELEGRAM_BOT_TOKEN": "123456:not-a_token", "TELEGRAM_CHAT_ID": "-1001234567890"}


@pytest.fixture
def bot_api():
    """Telegram's sendMessage on loopback: its address, and the requests that it has had."""
    requests = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.put((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"ok": true, "result": {"message_id": 1, "chat": {"id": 1}}}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("env", [TELEGRAM, {}])
def test_amtool_accepts_it_with_telegram_and_without(env, tmp_path):
    file = tmp_path / "alertmanager.yaml"
    file.write_text(run(RENDER, env=env))
    run("amtool", "check-config", file)
    for severity in ("critical", "warning"):
        assert (
            run("amtool", "config", "routes", "test", f"--config.file={file}", f"severity={severity}") == "telegram\n"
        )
    assert ("telegram_configs" in yaml.safe_load(file.read_text())["receivers"][0]) == bool(env)


@pytest.mark.parametrize(
    "wrong", [{"TELEGRAM_CHAT_ID": ""}, {"TELEGRAM_CHAT_ID": "@team"}, {"TELEGRAM_BOT_TOKEN": '1:not-a_token"\n1:a'}]
)
def test_half_a_setting_is_refused_without_showing_the_token(wrong):
    said = run(RENDER, env=TELEGRAM | wrong, status=2)
    assert "Set both" in said
    assert "not-a_token" not in said


def test_inhibitions_name_alerts_that_exist():
    named = set(re.findall(r"Tieout\w+", run(RENDER)))
    assert named
    assert named <= alerts().keys()


def test_a_halt_reaches_telegram_and_silences_its_consequences(background, bot_api, tmp_path):
    config = yaml.safe_load(run(RENDER, env=TELEGRAM))
    config["receivers"][0]["telegram_configs"][0]["api_url"], requests = bot_api
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{free_port()}"
    options = ["--config.file=config.yaml", "--storage.path=data", f"--web.listen-address={url[7:]}"]
    background("prometheus-alertmanager", *options, "--cluster.listen-address=", cwd=tmp_path)
    eventually(lambda: answers(f"{url}/-/ready"))

    def alert(name, summary="", pipeline="erp", **labels):
        rule = alerts()[name]
        return {
            "labels": {"alertname": name, "pipeline": pipeline, **rule["labels"], **labels},
            "annotations": rule["annotations"] | {"summary": summary},
        }

    firing = [
        alert("TieoutHalted", "The <pipeline> is halted.", stream="pipeline"),
        alert("TieoutFarBehind"),
        alert("TieoutNotGreen"),
        alert("TieoutNotGreen", pipeline="crm"),
    ]
    httpx.post(f"{url}/api/v2/alerts", json=firing, trust_env=False).raise_for_status()

    path, message = requests.get(timeout=25)
    assert (path, message["chat_id"]) == ("/bot123456:not-a_token/sendMessage", "-1001234567890")
    assert message["text"] == "FIRING: TieoutHalted erp\nThe <pipeline> is halted.\ndocs/runbook.md#tieouthalted"
    assert not message.get("parse_mode")
    active = httpx.get(f"{url}/api/v2/alerts", params={"inhibited": "false"}, trust_env=False).json()
    assert {(found["labels"]["alertname"], found["labels"]["pipeline"]) for found in active} == {
        ("TieoutHalted", "erp"),
        ("TieoutNotGreen", "crm"),
    }
