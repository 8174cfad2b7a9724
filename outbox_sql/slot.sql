-- The replication slot. Run it after changelog.sql and before any table is captured, outside a transaction.
-- With the relay there is no slot: run only the last statement.
-- It waits for the transactions that are open, and blocks none. Safe to repeat.
--   psql -v ON_ERROR_STOP=1 -v name=erp -f slot.sql
\set slot tieout_ :name

-- From PostgreSQL 17 on it is a failover slot, of which standbys can keep a copy.
-- It is no DO block, because making a slot inside one can fail while other transactions change the catalog.
select format('select pg_create_logical_replication_slot(%L, ''pgoutput''%s)', :'slot',
              case when current_setting('server_version_num')::int >= 170000 then ', failover => true' end)
where not exists (select from pg_replication_slots where slot_name = :'slot') \gexec

-- A pipeline is owed the events that follow its slot. If it is the only one, it is owed all that none has delivered.
with former as (delete from tieout.pipelines where name = '(none)' returning accounted)
insert into tieout.pipelines (name, born)
select :'slot', case when exists (select from tieout.pipelines where name <> '(none)') then pg_current_snapshot()
                     else (select format('%s:%1$s:', accounted)::pg_snapshot from former where accounted > 0) end
on conflict do nothing;
