-- Publishes what is inserted into an outbox table that you already have, in Debezium's shape. Safe to repeat.
-- Each row is copied to tieout.outbox in its own transaction, so writers may go on deleting theirs at once, and a row
-- that tieout.outbox would refuse is refused. An empty `outbox` stops it.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -v outbox=public.outbox -f adopt_outbox.sql
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
set local lock_timeout = '500ms';
set local search_path = :"schema", :"trigger_schema", pg_temp;
set local tieout.adopted = :'outbox';

do $$
declare
    wanted regclass := nullif(current_setting('tieout.adopted'), '')::regclass;
    trigger_name text := (select slot || '_forward' from pipeline);
    stale regclass;
begin
    for stale in select tgrelid from pg_trigger where tgname = trigger_name and tgparentid = 0
                 and tgrelid is distinct from wanted loop
        execute format('drop trigger %I on %s', trigger_name, stale);
    end loop;
    if wanted is not null
       and not exists (select from pg_trigger where tgname = trigger_name and tgrelid = wanted and tgenabled <> 'D') then
        execute format('create or replace trigger %I after insert on %s for each row execute function forward()',
                       trigger_name, wanted);
    end if;
end $$;
