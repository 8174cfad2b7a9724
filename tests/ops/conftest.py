import contextlib
import os
import subprocess

import pytest

from tieout.stack.jaeger import Jaeger
from tieout.stack.local import give_ports


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    """Above all, no test may reach the developer's own collector or Telegram chat."""
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TELEGRAM_", "COMPOSE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    service = Jaeger(tmp_path_factory.mktemp("jaeger"))
    give_ports(service)
    try:
        service.start()
        yield service
    finally:
        service.kill()


@pytest.fixture
def background():
    """Starts programs, and ends them after the test."""
    with contextlib.ExitStack() as started:

        def start(*command, **options):
            process = started.enter_context(subprocess.Popen(list(map(str, command)), **options))
            started.callback(process.kill)
            return process

        yield start
