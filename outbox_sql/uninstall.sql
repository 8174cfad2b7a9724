-- Removes one pipeline, and with the last one the outbox. Drop the slot as well, once the connector is deleted:
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -f uninstall.sql
--   psql -c "select pg_drop_replication_slot('tieout_erp')"
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
\set slot tieout_ :name
\set wal_slot :slot __wal
set local lock_timeout = '500ms';

drop publication if exists :"slot", :"wal_slot";
drop schema if exists :"schema", :"trigger_schema" cascade;  -- takes the triggers with it
delete from tieout.pipelines where name = :'slot';
delete from tieout.versions where part = :'schema';

do $$ begin
    if exists (select from tieout.versions where part <> 'outbox') then
        return;
    end if;
    drop function tieout.emit(text, text, text, text, uuid, text), tieout.emit(text, text, text, jsonb, uuid, text),
                  tieout.emit(text, text, text, json, uuid, text), tieout.send;
    drop view tieout.events;
    drop table tieout.outbox, tieout.binary_outbox, tieout.pipelines, tieout.versions;
    drop sequence tieout.outbox_seq;
    drop function tieout.new_id;
    if not exists (select from tieout.outbox_archive) then
        drop table tieout.outbox_archive;
    end if;
    begin
        if exists (select from pg_extension where extname = 'hstore' and extnamespace = 'tieout'::regnamespace) then
            drop extension hstore;
        end if;
        drop schema tieout;
    exception when dependent_objects_still_exist then
        raise notice 'The schema tieout stays, because it has archived events, or something that is not ours.';
    end;
end $$;
