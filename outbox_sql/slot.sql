-- The replication slot. Run it after changelog.sql and before any table is captured, outside a transaction.
-- With the relay there is no slot: run only the last statement.
-- It waits for the transactions that are open, and blocks none. Safe to repeat.
--   psql -v ON_ERROR_STOP=1 -v name=erp -f slot.sql
\set slot tieout_ :name

select pg_create_logical_replication_slot(:'slot', 'pgoutput')
where not exists (select from pg_replication_slots where slot_name = :'slot');

-- A pipeline is owed the events that follow its slot. If it is the only one, it is owed all that none has delivered.
with former as (delete from tieout.pipelines where name = '(none)' returning accounted)
insert into tieout.pipelines (name, born)
select :'slot', case when exists (select from tieout.pipelines where name <> '(none)') then pg_current_snapshot()
                     else (select format('%s:%1$s:', accounted)::pg_snapshot from former where accounted > 0) end
on conflict do nothing;
