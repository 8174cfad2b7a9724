"""Mirror a database through Debezium and Kafka, handle its events once, and prove that the copy is right."""

from tieout.app import App
from tieout.emit import Avro, emit
from tieout.errors import Retry, TieoutError
from tieout.messages import Change, Event

__all__ = ["App", "Avro", "Change", "Event", "Retry", "TieoutError", "emit"]
