"""A DBOS workflow of three transactions: DSN. For each line "FIRST COUNT THREADS" it runs those orders, and answers.

Workflows are called directly, which is faster than through a queue, and at READ COMMITTED, as tieout's steps are.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import text

POOL = {"pool_size": 20, "pool_pre_ping": False}
WRITE = text("insert into steps values (:id, :step)")

DBOS(config={"name": "bench", "system_database_url": sys.argv[1], "db_engine_kwargs": POOL, "log_level": "ERROR"})
database = SQLAlchemyDatasource.create(sys.argv[1], engine_kwargs=POOL)


@database.transaction(isolation_level="READ COMMITTED")
def step(order, name):
    database.sql_session().execute(WRITE, {"id": order, "step": name})


@DBOS.workflow()
def fulfil(order):
    for name in ("reserve", "charge", "ship"):
        step(order, name)


DBOS.launch()
print("ready", flush=True)
for line in sys.stdin:
    first, count, threads = map(int, line.split())
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fulfil, range(first, first + count)))
    print("done", flush=True)
DBOS.destroy()
