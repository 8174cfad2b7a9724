-- One pipeline's changelog, markers and publication. Run outbox.sql first. Safe to repeat.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -f changelog.sql
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
\set slot tieout_ :name
set local lock_timeout = '500ms';

-- Every writer of a table must be allowed to execute its row function, but may reach it through the triggers alone. So
-- such functions have a schema of their own, apart from the tables, whose readers need USAGE. Those with fixed names
-- are here only while this file runs. `capture` and `capture_shared` are format 2's, which stay until their triggers go.
create schema if not exists :"schema";
create schema if not exists :"trigger_schema";
set local search_path = :"schema", :"trigger_schema", pg_temp;

create or replace procedure move_trigger_functions(home text) language plpgsql as $$
declare
    routine regprocedure;
begin
    for routine in select p.oid from pg_proc p join pg_namespace n on n.oid = pronamespace
                   where nspname = any (current_schemas(false)) and nspname <> home
                     and proname in ('capture', 'capture_shared', 'forward') loop
        execute format('alter function %s set schema %I', routine, home);
    end loop;
end $$;
call move_trigger_functions(:'schema');

create table if not exists pipeline (
    only_row boolean primary key default true check (only_row),
    slot text not null,
    id uuid not null default gen_random_uuid()  -- tells this installation from another of the same name
);
insert into pipeline (slot) values (:'slot') on conflict do nothing;

-- A version is taken while the row's lock is held, so the versions of one key rise. A cache would break that.
-- Each message takes a block of them, one for each of its rows, and the sequence gives the block's last.
create sequence if not exists versions increment 4096 start 4096 cache 1;

create table if not exists changelog (
    xid bigint not null default pg_current_xact_id()::text::bigint,
    version bigint not null,
    id uuid not null,
    table_name text not null,
    key text not null,      -- the Kafka key
    payload text not null,  -- the Kafka value
    created_at timestamptz not null default now(),
    primary key (xid, version)
);

-- Messages too large for Kafka. The changelog carries a pointer, and the consumer reads them here.
create table if not exists oversize (
    version bigint primary key,
    payload text not null
);

do $$ begin
    if (select seqincrement from pg_sequence where seqrelid = 'versions'::regclass) = 1 then  -- format 2's
        perform nextval('versions');
        alter sequence versions increment 4096 start 4096;
    end if;
    -- PostgreSQL's own compression would be most of what a pack costs to write.
    if (select 'lz4' = any (enumvals) from pg_settings where name = 'default_toast_compression')
       and (select attcompression <> 'l' from pg_attribute where attrelid = 'changelog'::regclass and attname = 'payload') then
        alter table changelog alter payload set compression lz4;
        alter table oversize alter payload set compression lz4;
    end if;
end $$;

-- One row for each change. `key` is TABLE:["KEY"], and `message` is the version of its row in the changelog.
-- A message of format 1 is one change, and has that as its Kafka key.
create or replace view changes as
select xid, c.version + place - 1 as version, c.version as message, id as message_id, table_name, created_at,
       case when place = 1 then id else (left(id::text, 32) || lpad(to_hex(place - 1), 4, '0'))::uuid end as id,
       case when strpos(c.key, ':') > 0 then c.key else table_name || ':' || row_key::text end as key
from changelog c left join oversize o on o.version = c.version, json_array_elements(case when strpos(c.key, ':') > 0 then '[0]'
    else split_part(split_part(coalesce(o.payload, c.payload), ',"rows":', 1), ',"keys":', 2)::json end
) with ordinality as keys (row_key, place);

\ir packs.sql
\ir triggers.sql

-- For the trigger that adopt_outbox.sql makes.
create or replace function forward() returns trigger language plpgsql security definer
set search_path from current as $$
declare
    theirs bigint := get_lastval();
begin
    insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload)
    values (case when new.id::text ~* '^[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}$' then new.id::text
                 else md5(tg_table_name || ':' || new.id::text) end::uuid,
            coalesce(new.aggregatetype::text, ''), coalesce(new.aggregateid::text, ''), coalesce(new.type::text, ''),
            new.payload::text)
    on conflict (id) do nothing;
    perform put_lastval(theirs);
    return null;
end $$;

-- A fence is one marker for every partition of every topic. A target that has them all has everything that
-- committed before the fence was called. The connector's heartbeat is a fence too.
create table if not exists topics (
    topic text primary key,
    partitions integer not null,
    wal boolean not null default false  -- the second connector writes it, and so carries its markers
);
create sequence if not exists fences cache 1;
create table if not exists markers (
    id uuid primary key,
    topic text not null,
    partition integer not null,
    kind text not null,
    payload text not null
);

create table if not exists wal_markers (like markers including all);

-- One row for each fence. A source that does not know a marker of its own has been put back in time.
create table if not exists beats (
    fence bigint primary key default nextval('fences'),
    at timestamptz not null default clock_timestamp(),
    version bigint not null,
    started timestamptz not null default pg_postmaster_start_time()
);

create or replace function fence() returns bigint language plpgsql security definer
set search_path from current set timezone = 'UTC' as $$
declare
    beat beats;
begin
    -- The log is read only as far as it has been flushed, and the beat must not wait for a standby to be seen.
    perform set_config('synchronous_commit', 'local', true);
    insert into beats (version) select case when is_called then last_value else 0 end from versions returning * into beat;
    with wanted as (
        select id, topic, partition, wal, json_build_object(
            'v', 1, 'id', id, 'kind', 'marker', 'fence', beat.fence, 'at', beat.at, 'version', beat.version) as payload
        from (select gen_random_uuid() as id, topic, wal, generate_series(0, partitions - 1) as partition from topics) as t
    ), first as (insert into markers select id, topic, partition, 'marker', payload from wanted where not wal)
    insert into wal_markers select id, topic, partition, 'marker', payload from wanted where wal;
    -- The inserts are in the log, which is all that the connectors read.
    delete from markers;
    delete from wal_markers;
    return beat.fence;
end $$;

insert into beats (version) select 0 where not exists (select from beats);

-- The order in which transactions with events committed. Debezium has that from the log, and the relay from here.
create table if not exists commits (
    xid bigint not null default pg_current_xact_id()::text::bigint,
    place bigint generated always as identity,
    primary key (xid, place)
);

create or replace function note_commit() returns trigger language plpgsql security definer
set search_path from current as $$
declare
    theirs bigint := get_lastval();
begin
    insert into commits default values;
    perform put_lastval(theirs), set_config(tg_argv[0], '', true);
    return null;
end $$;

-- The trigger is deferred, so it runs as the transaction commits. The setting keeps it to once for all its events.
create or replace procedure order_commits(wanted boolean)
language plpgsql set search_path from current set lock_timeout = '500ms' as $$
declare
    name text := (select slot || '_commit' from pipeline);
    outbox regclass;
begin
    foreach outbox in array '{tieout.outbox,tieout.binary_outbox}'::regclass[] loop
        execute format('drop trigger if exists %I on %s', name, outbox);
        continue when not wanted;
        execute format(
            'create constraint trigger %1$I after insert on %2$s initially deferred for each row when ('
            'case when current_setting(%3$L, true) = ''due'' then false else set_config(%3$L, ''due'', true) = ''due'' end'
            ') execute function note_commit(%3$L); alter table %2$s enable always trigger %1$I',
            name, outbox, 'tieout.' || name);
    end loop;
end $$;

-- The connector calls this on connecting. Left alone, Debezium would make a new slot and skip the gap in silence.
create or replace function require_slot(suffix text default '') returns void language plpgsql security definer
set search_path from current as $$
begin
    if not exists (select from pg_replication_slots join pipeline on slot_name = slot || suffix) then
        raise exception 'The replication slot is gone, and changes may be missing. Run: tieout heal';
    end if;
end $$;

-- PostgreSQL takes any reader of the log for a standby if its name matches, and commits then wait for Kafka. So a
-- connector calls this on connecting and with each heartbeat. It runs with the caller's rights, since a role may
-- always end its own sessions.
create or replace function stand_aside(slot text) returns void language plpgsql
set search_path = pg_catalog, pg_temp as $$
begin
    if exists (select from regexp_matches(lower(current_setting('synchronous_standby_names')), '"(?:[^"]|"")*"|\*', 'g') as name
               where name[1] in ('*', '"*"', '"debezium streaming"')) then
        perform pg_terminate_backend(active_pid) from pg_replication_slots where slot_name in (slot, slot || '__wal');
        raise exception 'synchronous_standby_names would take the connector for a standby. Name the real standbys there';
    end if;
end $$;

revoke all on function table_named, fence, require_slot from public;
revoke all on routine note_commit, move_trigger_functions from public;
call move_trigger_functions(:'trigger_schema');

do $$ begin
    if not exists (select from pg_publication join pipeline on pubname = slot) then
        execute format('create publication %I for table tieout.outbox, tieout.binary_outbox, changelog, markers '
                       'with (publish = insert)',
                       (select slot from pipeline));
        execute format('create publication %I for table wal_markers with (publish_via_partition_root)',
                       (select slot || '__wal' from pipeline));
    end if;
end $$;

-- Makes these the tables that the second connector reads straight from the log, with no trigger on them.
create or replace procedure publish_tables(wanted regclass[])
language plpgsql set search_path from current set lock_timeout = '500ms' as $$
declare
    publication text := (select slot || '__wal' from pipeline);
    published regclass[] := array(select prrelid from pg_publication_rel join pg_publication p on p.oid = prpubid
                                  where pubname = publication and prrelid <> 'wal_markers'::regclass);
    source regclass;
begin
    for source in select unnest(published) except select unnest(wanted) loop
        execute format('alter publication %I drop table %s', publication, source);
    end loop;
    for source in select unnest(wanted) except select unnest(published) loop
        -- What a transaction wrote before this is never sent, so none may be open: the first load would miss it too.
        execute format('lock table %s in share mode', source);
        execute format('alter publication %I add table %s', publication, source);
    end loop;
end $$;

revoke all on procedure publish_tables, order_commits from public;

insert into tieout.versions values (:'schema', 3) on conflict (part) do update set version = excluded.version;
