-- Publishes what is inserted into an outbox table that you already have, in Debezium's shape. Safe to repeat.
-- Each row is copied to tieout.outbox in its own transaction, so writers may go on deleting theirs at once.
--   psql -1 -v ON_ERROR_STOP=1 -v outbox=public.outbox -f adopt_outbox.sql
set local lock_timeout = '500ms';

create or replace function tieout.forward() returns trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
    insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload)
    values (case when new.id::text ~* '^[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}$' then new.id::text
                 else md5(tg_table_name || ':' || new.id::text) end::uuid,
            coalesce(new.aggregatetype::text, ''), coalesce(new.aggregateid::text, ''), coalesce(new.type::text, ''),
            new.payload::text)
    on conflict (id) do nothing;
    return null;
end $$;

select set_config('tieout.adopted', :'outbox', true);
do $$ begin
    if not exists (select from pg_trigger where tgrelid = current_setting('tieout.adopted')::regclass
                   and tgname = 'tieout_forward' and tgenabled <> 'D') then
        execute format('create or replace trigger tieout_forward after insert on %s '
                       'for each row execute function tieout.forward()', current_setting('tieout.adopted')::regclass);
    end if;
end $$;
