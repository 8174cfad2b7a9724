"""What tieout is measured beside. A Python peer runs in an environment of its own, and imports nothing of ours."""

import subprocess
import sys
from pathlib import Path

from tieout.stack.system import cache_dir

HERE = Path(__file__).parent
PINS = {
    "reladiff": ["reladiff==0.6.0", "psycopg2-binary==2.9.13"],
    "FastStream": ["faststream==0.7.8", "aiokafka==0.14.0", "asyncpg==0.32.0", "uvloop==0.24.0"],
    "DBOS": ["dbos==3.9.0", "SQLAlchemy==2.1.10", "psycopg[binary]==3.3.11"],
}


def install(bench, peer):
    """The `bin` folder of the peer's environment, or None if it cannot be had."""
    folder, pins = cache_dir() / peer.lower(), PINS[peer]
    installed = folder / "pins.txt"
    if not installed.exists() or installed.read_text().split() != pins:
        subprocess.check_call([sys.executable, "-m", "venv", "--clear", folder])
        if subprocess.call([folder / "bin/pip", "install", "--quiet", *pins]):
            bench.not_run(peer, f"pip could not install {' '.join(pins)}.")
            return None
        installed.write_text("\n".join(pins))
    return folder / "bin"
