-- Removes one pipeline. The outbox and tieout.emit stay, since the application uses them.
-- Drop the slot as well, once the connector is deleted:
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -f uninstall.sql
--   psql -c "select pg_drop_replication_slot('tieout_erp')"
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
\set slot tieout_ :name
\set wal_slot :slot __wal
set local lock_timeout = '500ms';

drop publication if exists :"slot", :"wal_slot";
drop schema if exists :"schema", :"trigger_schema" cascade;  -- takes the triggers with it
delete from tieout.versions where part = :'schema';
update tieout.pipelines set name = '(none)', accounted = greatest(accounted, pg_snapshot_xmin(born)::text::bigint)
where name = :'slot' and not exists (select from tieout.pipelines where name <> :'slot');
delete from tieout.pipelines where name = :'slot';

-- Format 2 installed hstore.
do $$ begin
    if exists (select from pg_extension where extname = 'hstore' and extnamespace = 'tieout'::regnamespace) then
        drop extension hstore;
    end if;
exception when dependent_objects_still_exist or insufficient_privilege then
    null;  -- another pipeline uses it, or a table does
end $$;
