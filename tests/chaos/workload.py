"""Bank transfers and row churn, and the evidence that they leave for the checker."""

import contextlib
import threading

import psycopg

ACCOUNTS = 2000
SOURCE = f"""
create table accounts (id int primary key, balance bigint not null, n bigint not null, note text);
insert into accounts select g, 1000, 0 from generate_series(1, {ACCOUNTS}) g;
create table items (id int primary key, n bigint not null, note text);
create sequence stamps;
create table journal (account int, n bigint, delta int);  -- what was committed; not replicated

create function move(account int, delta int, flag text) returns void language sql as $$
    with moved as (update accounts set balance = balance + delta, n = n + 1 where id = account returning n),
         noted as (insert into journal select account, n, delta from moved)
    select tieout.emit('account', account::text, 'Moved', json_build_object('n', n, 'delta', delta, 'flag', flag))
      from moved
$$;

-- Writer 0 or 1 keeps to its own accounts and items, so that the two commit out of order and never deadlock.
create function work(writer int, flag text) returns void language plpgsql as $$
declare
    amount int;
    item int;
begin
    for step in 1..5 loop
        amount := random() * 100;
        perform move(floor(random() * {ACCOUNTS // 2})::int * 2 + 1 + writer, amount, flag);
        perform move(floor(random() * {ACCOUNTS // 2})::int * 2 + 1 + writer, -amount, flag);
        item := floor(random() ^ 3 * 2000)::int * 2 + writer;
        if random() < 0.3 then
            delete from items where id = item;
        else
            insert into items values (item, nextval('stamps'), flag) on conflict (id) do update
              set n = excluded.n, note = flag;
        end if;
    end loop;
end $$;
"""
TARGET = """
create table accounts (id int primary key, balance bigint, n bigint, note text);
create table items (id int primary key, n bigint, note text constraint poison check (note <> 'poison'));
create table handled (at bigserial, account int, n bigint, delta int, flag text);
create table history (at bigserial, name text, id int, n bigint, operation text);
create function remember() returns trigger language plpgsql as $$ begin
    insert into history (name, id, n, operation) values (tg_table_name, coalesce(new.id, old.id), coalesce(new.n,
      old.n), tg_op);
    return null;
end $$;
create trigger remember after insert or update or delete on accounts for each row execute function remember();
create trigger remember after insert or update or delete on items for each row execute function remember();
alter table accounts enable always trigger remember;
alter table items enable always trigger remember;
"""
HANDLERS = """
import os

from tieout.runtime import consumer

# A large batch keeps only each key's last change, which would hide an old one that got through.
consumer._BATCH_RECORDS = int(os.environ.get("BATCH", consumer._BATCH_RECORDS))
if os.environ.get("WITHOUT") == "the inbox":
    from tieout.store import inbox
    claim = inbox.claim
    inbox.claim = lambda *arguments: claim(*arguments) and set()
if os.environ.get("WITHOUT") == "the version guard":
    from tieout.apply import writer
    writer._GUARDS["stream"] = writer.Guard.ALWAYS

@app.on("account", "Moved")
def moved(event, tx):
    tx.execute("insert into handled (account, n, delta, flag) values (%s, %s, %s, %s)", (event.key,
      *event.payload.values()))
    if event.payload["flag"] == "poison" and not os.environ.get("MENDED"):
        raise ValueError("poison")
"""
MESSAGES_PER_CALL = 24  # ten events, ten account changes and about four item changes


class Traffic:
    def __init__(self, p, rate, seed):
        self.calls = 0
        self._stop = threading.Event()
        self._writers = [threading.Thread(target=self._write, args=(p, writer, rate, seed)) for writer in (0, 1)]

    def __enter__(self):
        for writer in self._writers:
            writer.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for writer in self._writers:
            writer.join()

    @property
    def messages(self):
        return self.calls * MESSAGES_PER_CALL

    def _write(self, p, writer, rate, seed):
        turn = 0
        while not self._stop.wait(0.1):
            with contextlib.suppress(psycopg.OperationalError), p.source.connect() as conn:
                conn.execute("select setseed(%s)", [(seed + writer + turn) % 1000 / 1000])
                while not self._stop.wait(2 * MESSAGES_PER_CALL / rate):
                    turn += 1
                    doomed = turn % 20 == 0
                    conn.execute("select work(%s, %s)", (writer, "rolled back" if doomed else "ok"))
                    conn.rollback() if doomed else conn.commit()
                    self.calls += not doomed
