"""Someone who keeps reading the replica. It imports nothing of tieout."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg


class Reader:
    """While its block runs, it reads one row from each query, all in one snapshot, again and again.

    `seen` has each answer that differs from the one before. The first is read on entry, and the last on leaving.
    """

    def __init__(self, db, *queries, pause=0.005, through_outages=False):
        self.seen, self.reads = [], 0
        self._db, self._queries, self._pause, self._conn = db, queries, pause, None
        self._outages = psycopg.OperationalError if through_outages else ()
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(1)

    def __enter__(self):
        self._read()
        self._reading = self._pool.submit(self._keep_reading)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        try:
            self._reading.result()
            self._read()
        finally:
            self._conn.close()

    def _keep_reading(self):
        while not self._stop.wait(self._pause):
            self._read()

    def _read(self):
        try:
            if not self._conn or self._conn.closed:
                self._conn = self._db.connect()
                self._conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            answer = tuple(self._conn.execute(query, prepare=False).fetchone() for query in self._queries)
            self._conn.rollback()
        except self._outages:
            self._conn.close()
            return
        self.reads += 1
        if [answer] != self.seen[-1:]:
            self.seen.append(answer)
