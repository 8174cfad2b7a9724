"""A folder of exports, and a FileSource that reads it."""

import json
import os

from tieout.capture.poll.files import FileSource
from tieout.config.kinds import Files, PollSettings


class Drops:
    def __init__(self, folder, *, types=None, key=("id",), settings=None, **options):
        self.folder, self.clock = folder, 1_700_000_000
        files = Files(**{"snapshots": "full*", "increments": "delta*"} | options)
        self.source = FileSource("docs", PollSettings(capture="file", key=key, file=files, **settings or {}), folder)
        self.source.types = types or {}
        self.rows = {}

    def put(self, name, content="", age=0):
        """Each file is a minute newer than the last, less its `age` in seconds, and has long settled."""
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.clock += 60
        os.utime(path, (self.clock - age,) * 2)

    def poll(self):
        """Apply each file that ends to `rows`, deleting only by sealed snapshots. Returns their last pages."""
        ends, pending = [], []
        for page in self.source.poll(self.source.cursor):
            pending.append(page)
            if page.cursor is not None:
                self.source.cursor = json.loads(json.dumps(page.cursor))
                if page.whole and page.sealed:
                    self.rows.clear()
                for part in pending:
                    self.rows |= {row["id"]: row["v"] for row in part.rows}
                    for row in part.gone:
                        self.rows.pop(row["id"], None)
                ends, pending = [*ends, page], []
        return ends

    def scan(self):
        rows = [(row["id"], row["v"]) for row in self.source.scan()]
        assert len(rows) == len(dict(rows))
        return dict(rows)
