"""Fetches Kafka and Debezium with Maven, once, into the user's cache."""

import subprocess
import tempfile
from collections import deque
from pathlib import Path

from rich.console import Console

from tieout.model.errors import TieoutError
from tieout.stack import system

KAFKA_VERSION = "4.3.2"
DEBEZIUM_VERSION = "3.7.1.Final"  # earlier releases can skip changes on restart

_KAFKA = ("kafka_2.13", "connect-runtime", "connect-json", "connect-transforms", "kafka-tools")
_POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>tieout</groupId><artifactId>jars</artifactId><version>1</version>
<dependencies>{}</dependencies></project>"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def kafka() -> Path:
    """The folder of jars that broker and worker run from."""
    artifacts = [f"org.apache.kafka:{name}:{KAFKA_VERSION}" for name in _KAFKA]
    return _fetch(f"kafka-{KAFKA_VERSION}", [*artifacts, "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5"])


def debezium(database: str) -> Path:
    """The plugin folder of one Debezium connector, less the jars that the worker provides."""
    artifact = f"io.debezium:debezium-connector-{database}:{DEBEZIUM_VERSION}"
    return _fetch(f"debezium-{database}-{DEBEZIUM_VERSION}", [artifact], "-DexcludeGroupIds=org.apache.kafka,org.slf4j")


def fetched_connectors() -> list[Path]:
    return list(system.cache_dir().glob(f"debezium-*-{DEBEZIUM_VERSION}"))


def _fetch(name: str, artifacts: list[str], *options: str) -> Path:
    pom = _POM.format("".join(_DEPENDENCY.format(*artifact.split(":")) for artifact in artifacts))
    folder = system.cache_dir() / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        Path(work, "pom.xml").write_text(pom)
        goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars", *options]
        _run_maven(name, goal, work)
        if not folder.exists():
            Path(work, "jars").rename(folder)  # the folder appears whole or not at all
    return folder


def _run_maven(name: str, arguments: list[str], work: str) -> None:
    console = Console(stderr=True)
    console.print(f"Downloading {name} into {system.cache_dir()}", markup=False, highlight=False)
    last: deque[str] = deque(maxlen=15)
    files = 0
    command = [str(system.maven()), "--batch-mode", *arguments]
    with (
        subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as maven,
        console.status(name) as status,
    ):
        for line in maven.stdout or ():
            last.append(line)
            if "Downloaded from" in line:
                files += 1
                status.update(f"{name}: {files} files")
                if files % 100 == 0 and not console.is_terminal:
                    console.print(f"  {files} files")
    if maven.returncode:
        raise TieoutError(f"Maven could not fetch {name}. Check the network and try again. It said:\n{''.join(last)}")
