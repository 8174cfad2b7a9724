"""CSV and xlsx exports in a folder, as snapshots or increments."""

from tieout.sources.files.source import FileSource

__all__ = ["FileSource"]
