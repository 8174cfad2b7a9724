import json
import os
import pty
import re
import subprocess
import sys

LOGGING = """
import logging, warnings
from tieout.model.errors import hide
from tieout.telemetry import logs
logs.configure(service=True)
hide("hunter2")
log = logging.getLogger("shop")
log.warning("Key %s", "\\x1b[2J", extra={"trace_id": "ab" * 16})
try:
    raise ValueError("the password is " + "hunter2")
except ValueError:
    log.exception("It failed")
warnings.warn("hunter2 is old")
"""


def test_without_a_terminal_every_line_is_json_and_no_secret_is_in_it():
    said = subprocess.run([sys.executable, "-c", LOGGING], capture_output=True, text=True, check=True).stderr
    key, failure, warning = map(json.loads, said.splitlines())
    assert key | {"time": ""} == {
        "time": "",
        "level": "warning",
        "logger": "shop",
        "message": "Key \x1b[2J",
        "trace_id": "ab" * 16,
    }
    assert failure["message"].endswith("ValueError: the password is ***")
    assert "trace_id" not in failure
    assert "*** is old" in warning["message"]
    assert "hunter2" not in said


def test_a_terminal_gets_plain_lines_with_nothing_to_obey():
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", LOGGING], stderr=theirs, check=True)
    said = ""
    while "is old" not in said:
        said += os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert re.match(r"\d\d:\d\d:\d\d warning: Key \\x1b\[2J \(trace (ab){16}\)\r\n", said)
    assert "the password is ***" in said
    assert "hunter2" not in said
