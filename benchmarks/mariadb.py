"""What it costs to read and to poll MariaDB."""

import contextlib
import statistics
import time

from benchmarks.measure import timed
from benchmarks.workload import COLUMNS
from tests.support.mariadb import Maria, running
from tieout.capture.sql.alchemy import SqlSource
from tieout.config.kinds import PollSettings


def reading(bench):
    rows = bench.size(300_000)
    with running() as server:
        maria = Maria(server)
        maria(f"""create table docs ({COLUMNS.replace("timestamptz", "timestamp(6)")}, key (updated_at));
            insert into docs
            select seq, concat('DOC-', seq), 'invoice', 'posted', '2020-01-01' + interval seq % 365 day, seq % 50,
                   seq % 5000, seq * 1.37 % 100000, seq * 0.21 % 1000, 'EUR', concat('Memo for document ', seq),
                   '2020-01-01' + interval seq second
            from seq_1_to_{rows}""")
        with contextlib.closing(
            SqlSource("docs", PollSettings(capture="poll", cursor="updated_at"), maria.url)
        ) as source:
            source.types = {name: type.partition("(")[0] for name, type in source.describe()[0].items()}

            def poll(cursor, expected):
                count = 0
                for page in source.poll(cursor):
                    count, source.cursor = count + len(page.rows), page.cursor
                assert count == expected

            def idle():
                time.sleep(0.5)  # so that each one lists the open transactions
                return timed(poll, source.cursor, 0) * 1000

            def driver():
                with maria.connect() as connection:
                    assert connection.cursor().execute("select * from docs") == rows

            figures = bench.interleave(
                [
                    lambda: {"PyMySQL alone, rows/s": rows / timed(driver)},
                    lambda: {"tieout, rows/s": rows / timed(poll, None, rows)},
                    lambda: {"idle poll, ms": statistics.median(idle() for _ in range(5))},
                ]
            )
    bench.target("Rows read a second", figures["tieout, rows/s"], at_least=60_000)
    bench.target("An idle poll with our own side's time, ms", figures["idle poll, ms"], at_most=5)
