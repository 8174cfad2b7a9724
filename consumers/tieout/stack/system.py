"""Finds the programs that the stack runs, and installs the missing ones where apt can."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tieout.model.errors import ConfigError

_OLDEST_JAVA = 17
_OLDEST_POSTGRES = 15


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tieout"


def java() -> Path:
    return _require(f"Java {_OLDEST_JAVA} or later", _find_java, apt="default-jre-headless", brew="openjdk")


def maven() -> Path:
    return _require("Maven", lambda: _which("mvn"), apt="maven", brew="maven")


def postgres_bin() -> Path:
    """The folder that holds `initdb` and `postgres`."""
    what = f"A PostgreSQL server, {_OLDEST_POSTGRES} or later,"
    return _require(what, _find_postgres, apt="postgresql", brew="postgresql")


def _which(program: str) -> Path | None:
    found = shutil.which(program)
    return Path(found) if found else None


def _major(program: Path) -> int:
    said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\d+", said)
    return int(found[0]) if found else 0


def _find_java() -> Path | None:
    candidates = [_which("java"), *Path("/usr/lib/jvm").glob("*/bin/java")]
    return next((path for path in candidates if path and _major(path) >= _OLDEST_JAVA), None)


def _find_postgres() -> Path | None:
    packaged = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *Path("/usr").glob("pgsql-*/bin/initdb")]
    candidates = [_which("initdb"), *sorted(packaged, reverse=True)]
    return next((path.resolve().parent for path in candidates if path and _major(path) >= _OLDEST_POSTGRES), None)


def _require(what: str, find: Callable[[], Path | None], *, apt: str, brew: str) -> Path:
    if found := find():
        return found
    if _apt_install(apt) and (found := find()):
        return found
    command = f"brew install {brew}" if sys.platform == "darwin" else f"sudo apt-get install {apt}"
    raise ConfigError(f"{what} is needed and was not found. Install it and try again: {command}")


def _apt_install(package: str) -> bool:
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if not shutil.which("apt-get") or (sudo and not shutil.which("sudo")):
        return False
    print(f"Installing {package} with apt", file=sys.stderr)
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    steps = (["update"], ["install", "-y", "--no-install-recommends", package])
    return all(subprocess.run([*apt, *step], stdout=2).returncode == 0 for step in steps)
