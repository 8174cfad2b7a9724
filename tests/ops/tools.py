"""The files under test, and the programs that scripts/ops-tools installs."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import httpx
import yaml

from tieout.stack import system

ROOT = Path(__file__).parents[2]
COMPOSE = ROOT / "compose"
OBSERVABILITY = ROOT / "observability"
RULES = OBSERVABILITY / "prometheus/rules.yaml"
DASHBOARD = OBSERVABILITY / "grafana/dashboards/tieout.json"


def run(*command, env=None, status=0, **options):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True, **options
    )
    assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout if status == 0 else done.stderr


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def rules():
    return [rule for group in read_yaml(RULES)["groups"] for rule in group["rules"]]


def alerts():
    return {rule["alert"]: rule for rule in rules() if "alert" in rule}


def services(*overrides, env=None):
    """The services as Compose itself reads them, without the developer's own .env."""
    files = [f"--file={name}" for name in ("compose.yaml", *overrides)]
    compose = system.cache_dir() / "compose/bin/docker-compose"
    said = run(compose, *files, "--env-file", os.devnull, "config", "--format=json", cwd=COMPOSE, env=env)
    return json.loads(said)["services"]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
