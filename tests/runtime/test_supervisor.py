"""Jobs: their locks, their records, and their end."""

import threading

import pytest

from tests.support.pipeline import eventually
from tieout.model.errors import Gap, TieoutError, hide
from tieout.ops.status import evidence
from tieout.ops.status.report import Status
from tieout.pipeline.job import Job
from tieout.runtime import supervisor
from tieout.runtime.supervisor import Supervisor
from tieout.store import jobs, state

pytestmark = pytest.mark.postgres


@pytest.fixture
def target(direct, monkeypatch):
    monkeypatch.setattr(supervisor, "_RECORD_SECONDS", 0.02)
    monkeypatch.setattr(supervisor, "_LONGEST_REST", 0.01)
    return direct.setup().target


def records(target):
    return {job.name: job for job in jobs.read(target)}


def problems(target):
    evidence.of_jobs(now := Status("test", None, jobs=jobs.read(target)))
    return now.problems


def test_a_job_that_hangs_is_a_problem_once_its_last_success_is_too_old(direct, target):
    stop = threading.Event()
    with Supervisor(stop) as running:
        running.start(direct.direction, [Job("stuck", lambda *_: stop.wait(), every=1, age_limit=0.2)])
        assert "The stuck job has not finished a run" in eventually(lambda: problems(target))[0].text


def test_a_jobs_last_error_and_last_success_are_recorded_without_secrets(direct, target):
    hide("hunter2-password")
    mended = threading.Event()

    def work(*_):
        if not mended.is_set():
            raise TieoutError("It cannot log in with hunter2-password")

    with Supervisor(threading.Event()) as running:
        running.start(direct.direction, [Job("flaky", work, every=0.01)])
        eventually(lambda: "flaky" in records(target) and records(target)["flaky"].failures >= 3)
        failing, (problem,) = records(target)["flaky"], problems(target)
        assert (problem.severity, problem.cause) == ("error", "The flaky job fails: It cannot log in with ***.")
        assert (failing.is_failing, failing.succeeded_at, failing.error) == (True, None, "It cannot log in with ***")
        mended.set()
        eventually(lambda: problems(target), [])
    assert records(target)["flaky"].error == failing.error


def test_a_job_runs_only_under_its_lock_and_a_halt_is_recorded(direct, target):
    ran = threading.Event()

    def work(*_):
        ran.set()
        raise Gap("The history is broken")

    with Supervisor(threading.Event()) as running:
        with target.locked("its lock"):
            running.start(direct.direction, [Job("locked", work, 0.01, "its lock"), Job("free", lambda *_: None, 0.01)])
            first = eventually(lambda: records(target).get("free"))
            eventually(lambda: records(target)["free"] != first)
            assert not ran.is_set()
            assert not records(target)["locked"].succeeded_at
        eventually(lambda: records(target)["locked"].is_failing)
    assert [(halt.cause, halt.needs_heal) for halt in state.halts(target)] == [("The history is broken", True)]


def test_leaving_the_block_waits_for_the_jobs_of_every_direction(direct, target):
    stop, began, ended = threading.Event(), threading.Barrier(3), []

    def work(source, _):
        began.wait(10)
        stop.wait(10)
        source.run("select pg_sleep(0.1)")
        ended.append(threading.current_thread().name)

    with Supervisor(stop) as running:
        for name in ("forward", "back"):
            running.start(direct.direction, [Job(name, work, every=1)])
        began.wait(10)
    assert sorted(ended) == sorted(records(target)) == ["back", "forward"]
