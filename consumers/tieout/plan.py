"""Turns a configuration into its directions, each with its captures and writers. All other code follows the result."""

from pathlib import Path

from tieout.apply.cut_over import CutOverWriter
from tieout.apply.writer import ReplicaWriter
from tieout.capture.kinds import CAPTURES
from tieout.config import Config, file
from tieout.model.lifecycle import TableState
from tieout.pipeline.direction import Direction
from tieout.store.registry import Replica
from tieout.twoway import pair


def load(path: Path) -> Direction:
    return decide(file.load(path))


def decide(config: Config) -> Direction:
    """The direction that tieout.toml describes. If any table is two-way, its `back` is the other."""

    def reread() -> Config:
        return file.load(Path(config.loaded_from)) if config.loaded_from else config

    forward = Direction(config, CAPTURES, _writer_of, reread)
    if back := pair.back(config):
        forward.back = Direction(back, CAPTURES, _writer_of, lambda: pair.back(reread()) or back)
    return forward


def _writer_of(direction: Direction, replica: Replica) -> type[ReplicaWriter]:
    if replica.state is TableState.CUT_OVER:
        return CutOverWriter
    return pair.writer_of(replica.spec.settings) or direction.capture_of(replica.spec.settings).writer
