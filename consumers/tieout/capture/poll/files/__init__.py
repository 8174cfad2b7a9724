"""CSV and xlsx exports in a folder, as snapshots or increments."""

from tieout.capture.poll.files.source import FileSource

__all__ = ["FileSource"]
