import subprocess
import sys

import pytest

from tieout.model.errors import ConfigError, TieoutError
from tieout.stack import system
from tieout.stack.local import Stack
from tieout.stack.postgres import Postgres


def tieout(*arguments):
    return subprocess.run([sys.executable, "-m", "tieout", "stack", *arguments], capture_output=True, text=True)


def test_up_is_safe_to_repeat_and_env_prints_exports(stack):
    before = [service.process().pid for service in stack.services]
    assert tieout("up", "--dir", stack.folder).returncode == 0
    assert [service.process().pid for service in stack.services] == before
    shell = f'{tieout("env", "--dir", stack.folder).stdout} echo "$TIEOUT_KAFKA $TIEOUT_SOURCE_DSN"'
    assert subprocess.check_output(["sh", "-c", shell], text=True).split() == [
        stack.env()["TIEOUT_KAFKA"],
        stack.source.dsn("source"),
    ]


@pytest.mark.slow
def test_without_a_stack_env_says_how_to_start_one_and_down_does_nothing(tmp_path):
    (tmp_path / "mine.txt").touch()
    assert "tieout stack up" in tieout("env", "--dir", tmp_path).stderr
    assert tieout("down", "--delete", "--dir", tmp_path).returncode == 0
    with pytest.raises(ConfigError, match="holds other files"):
        Stack(tmp_path).up()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_service_that_fails_is_reported_with_its_log(stack, tmp_path):
    server = Postgres("clash", tmp_path, stack.source.port, "another")
    with pytest.raises(TieoutError, match=r"(?s)clash stopped while starting.*already in use"):
        server.start()
    server.delete()


def test_where_nothing_can_be_installed_the_command_is_printed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ConfigError, match="install maven"):
        system.maven()
