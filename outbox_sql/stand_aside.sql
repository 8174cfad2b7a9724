-- Keeps the connectors from becoming the source's synchronous standby. Run it after changelog.sql. Safe to repeat.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -f stand_aside.sql
\set schema tieout_capture_ :name

-- PostgreSQL takes any reader of the log for a standby if its name matches, and commits then wait for Kafka. So a
-- connector calls this on connecting and with each heartbeat. It runs with the caller's rights, since a role may
-- always end its own sessions.
create or replace function :"schema".stand_aside(slot text) returns void language plpgsql
set search_path = pg_catalog, pg_temp as $$
begin
    if exists (select from regexp_matches(lower(current_setting('synchronous_standby_names')), '"(?:[^"]|"")*"|\*', 'g') as name
               where name[1] in ('*', '"*"', '"debezium streaming"')) then
        perform pg_terminate_backend(active_pid) from pg_replication_slots where slot_name in (slot, slot || '__wal');
        raise exception 'synchronous_standby_names would take the connector for a standby. Name the real standbys there';
    end if;
end $$;
