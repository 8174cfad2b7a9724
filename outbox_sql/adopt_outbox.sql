-- Publishes what is inserted into an outbox table that you already have, in Debezium's shape. Safe to repeat.
-- Each row is copied to tieout.outbox in its own transaction, so writers may go on deleting theirs at once, and a row
-- that tieout.outbox would refuse is refused. An empty `outbox` stops it.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -v outbox=public.outbox -f adopt_outbox.sql
\set schema tieout_capture_ :name
set local lock_timeout = '500ms';
set local search_path = :"schema", pg_temp;
set local tieout.adopted = :'outbox';

create or replace function forward() returns trigger language plpgsql security definer
set search_path from current as $$
begin
    insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload)
    values (case when new.id::text ~* '^[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}$' then new.id::text
                 else md5(tg_table_name || ':' || new.id::text) end::uuid,
            coalesce(new.aggregatetype::text, ''), coalesce(new.aggregateid::text, ''), coalesce(new.type::text, ''),
            new.payload::text)
    on conflict (id) do nothing;
    return null;
end $$;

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
