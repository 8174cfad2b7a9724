"""Every kind of capture. They are set up in this order, and removed in the opposite one."""

from typing import Any

from tieout.capture.base import Capture
from tieout.capture.log.kind import LogCapture
from tieout.capture.poll.kind import PollCapture
from tieout.capture.topic.kind import TopicCapture
from tieout.capture.trigger.kind import TriggerCapture
from tieout.config.kinds import SETTINGS
from tieout.model.settings import Settings

CAPTURES: dict[type[Settings], type[Capture[Any]]] = {}


def register(kind: type[Capture[Any]]) -> None:
    CAPTURES[kind.settings_type] = kind
    SETTINGS.setdefault(kind.name, kind.settings_type)


register(TriggerCapture)
register(LogCapture)
register(TopicCapture)
register(PollCapture)
