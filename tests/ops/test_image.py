"""The consumer's image, built by buildah on a local base, and run with its own command against the local stack."""

import contextlib
import hashlib
import json
import re
import subprocess
import sys
import tarfile
import tomllib

import psutil
import pytest

from tests.ops.tools import COMPOSE, ROOT, answers, run, services
from tests.support.pipeline import eventually
from tests.telemetry.watched import shop
from tieout.stack import system
from tieout.stack.local import is_free

BASE = system.cache_dir() / "python-base.tar"


def wheels():
    """The dependencies, for the base's Python, so that the build needs no network."""
    with tarfile.open(BASE) as base:
        python = base.getmember("./usr/bin/python3").linkname.removeprefix("python")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    key = hashlib.sha256(repr((python, wanted, (ROOT / "constraints.txt").read_text())).encode()).hexdigest()
    folder = system.cache_dir() / f"wheels-{key[:12]}"
    if not (folder / "complete").exists():
        options = ["--only-binary=:all:", f"--python-version={python}", "-c", ROOT / "constraints.txt", "-d", folder]
        run(sys.executable, "-m", "pip", "download", *options, *wanted)
        (folder / "complete").touch()
    return folder


class Buildah:
    def __init__(self, folder):
        self.command = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, env={"BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}).strip()

    def config(self, image):
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """A store of its own, with the image `tieout` in it."""
    folder = tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    try:
        base = buildah("from", "scratch")
        buildah("add", base, BASE, "/")
        buildah("config", "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels", "--env=PATH=/usr/sbin:/usr/bin", base)
        buildah("commit", "--rm", base, "base")
        options = ["--pull=never", "--build-arg=BASE=localhost/base", f"--volume={wheels()}:/wheels:ro"]
        buildah("build", *options, "-f", COMPOSE / "Dockerfile", "-t", "tieout", ROOT)
        yield buildah
    finally:
        buildah("rm", "--all")
        buildah("rmi", "--all", "--force")


def test_the_image_has_the_whole_package_and_none_of_the_sources(buildah):
    inside = ["run", buildah("from", "--pull=never", "tieout"), "--"]
    assert buildah(*inside, "tieout", "--version").startswith("tieout ")
    probe = """
import os, tieout_erp.traffic, tieout_erp.demo
from importlib.resources import files
print(os.getuid(), os.path.exists("/src"), os.access("/opt/tieout/bin/tieout", os.W_OK))
print(all((files(f"tieout_{package}") / name).is_file() for package, name in
          [("connectors", "source.json"), ("outbox_sql", "outbox.sql"), ("observability", "jaeger.yaml")]))
"""
    assert buildah(*inside, "python3", "-c", probe).split() == ["10001", "False", "False", "True"]


def test_a_users_image_delivers_rows_and_sigterm_ends_it_cleanly(buildah, p, tmp_path):
    shop(p)
    documented = re.search(r"```dockerfile\n(.*?)```", (ROOT / "docs/containers.md").read_text(), re.DOTALL)[1]
    (p.folder / "Dockerfile").write_text(documented)
    buildah("build", "--pull=never", "-t", "shop", p.folder)
    config = buildah.config("shop")
    inside = [
        *(f"--env={name}={value}" for name, value in p.env.items()),
        buildah("from", "--pull=never", "shop"),
        "--",
    ]
    alive, ready = buildah.config("tieout")["Healthcheck"]["Test"], services()["consumer"]["healthcheck"]["test"]
    assert is_free(9464), "the image's own command listens on port 9464, which something else has"

    with (tmp_path / "log").open("w") as log:
        command = [*buildah.command, "run", "--isolation=chroot", *inside, *config["Entrypoint"], *config["Cmd"]]
        container = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        eventually(lambda: container.poll() is not None or answers("http://127.0.0.1:9464/readyz"))
        assert container.poll() is None, (tmp_path / "log").read_text()
        p.source("insert into items values (1, 'a')")
        p.emit(("order", 1, "Paid", {}), ("order", 1, "Logged", {}))
        eventually(lambda: p.target("table items") + p.target("table paid"), [(1, "a"), ("1",)])
        for check in (alive, ready):
            buildah("run", *inside, *check[1:])

        (consumer,) = [child for child in container.children(recursive=True) if child.name() == "tieout"]
        assert consumer.uids().effective != 0
        assert consumer.parent().name() != "sh"
        consumer.terminate()
        assert container.wait(20) == 0
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*container.children(recursive=True), container):
                process.kill()
    assert p.cluster.members() == [], "it has left the group, so its partitions move at once"
    assert {json.loads(line)["level"] for line in (tmp_path / "log").read_text().splitlines()} == {"info"}
    run(*buildah.command, "run", "--isolation=chroot", *inside, *alive[1:], status=1)
