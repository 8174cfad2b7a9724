import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Otherwise each of the many commands that the tests run would compile all of tieout again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Under the tests' light load, Java's optimizing compiler takes more of the processor than it saves.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
pytest.register_assert_rewrite("tests.support")

from tests.support import pipeline as support  # noqa: E402
from tests.support.direct import Direct  # noqa: E402
from tests.support.mariadb import maria, mariadb_server  # noqa: E402, F401
from tests.support.odata import odata  # noqa: E402, F401
from tests.support.registry import registry  # noqa: E402, F401
from tests.support.servers import own_database  # noqa: E402, F401
from tests.support.stack import other_postgres, running, turn  # noqa: E402
from tieout.stack.local import Stack  # noqa: E402

MEMORY = Path("/dev/shm")

# Capture, set-up and the main job, which `make test-pg18` runs for a second time.
ON_EVERY_POSTGRES = (
    "tests/capture/test_triggers.py",
    "tests/capture/debezium/test_postgres.py",
    "tests/operations/test_setup.py",
    "tests/test_main_job.py",
    "tests/harm/test_dumps.py",
    "tests/transactions/test_drawn.py",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def session_stack(pytestconfig):
    with running(kafka=not pytestconfig.getoption("fast")) as stack:
        yield stack


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Only the quick tests that need PostgreSQL at most.")


def is_fast(item):
    needs_more = "stack" in item.fixturenames and not item.get_closest_marker("postgres")
    return not (needs_more or "mariadb_server" in item.fixturenames or item.get_closest_marker("slow"))


def pytest_configure(config):
    """Tests mostly wait, so several run at once. Their processes share one stack, which this one removes."""
    if not os.environ.get("TIEOUT_TEST_STACK"):
        in_memory = config.getoption("fast") and MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > 2e9
        parent = tempfile.TemporaryDirectory(prefix="tieout-test-", dir=MEMORY if in_memory else None)
        Path(parent.name).chmod(0o755)
        folder = os.environ["TIEOUT_TEST_STACK"] = f"{parent.name}/stack"
        config.add_cleanup(parent.cleanup)
        config.add_cleanup(lambda: Stack(Path(folder)).down(delete=True))
    if os.environ.get("TIEOUT_TEST_POSTGRES") and not hasattr(config, "workerinput"):
        servers = contextlib.ExitStack()
        config.add_cleanup(servers.close)
        servers.enter_context(other_postgres(int(os.environ["TIEOUT_TEST_POSTGRES"])))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if not is_fast(item)])
        items[:] = filter(is_fast, items)
    if os.environ.get("TIEOUT_TEST_POSTGRES"):
        for item in items:
            if item.nodeid.startswith(ON_EVERY_POSTGRES):
                item.add_marker("pg18")


@pytest.fixture
def stack(session_stack, request):
    disruptive = request.node.get_closest_marker("disruptive") is not None
    with turn(session_stack, alone=disruptive):
        yield session_stack


@pytest.fixture
def pipelines(stack, tmp_path, request):
    """Makes pipelines, and removes them afterwards, last first."""
    kafka = not request.node.get_closest_marker("postgres")
    with contextlib.ExitStack() as made:
        yield lambda **options: made.enter_context(support.pipeline(stack, tmp_path, kafka=kafka, **options))
        if request.node.get_closest_marker("disruptive"):
            stack.up()  # if it failed, it may have left a service down


@pytest.fixture
def direct(p):
    """Applies `p`'s messages in this process, in an order of the test's choosing."""
    with contextlib.closing(Direct(p)) as made:
        yield made


@pytest.fixture
def p(pipelines):
    """A pipeline with two empty databases and no configuration yet."""
    return pipelines()
