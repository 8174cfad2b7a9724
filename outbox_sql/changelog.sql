-- One pipeline's changelog, markers and publication. Run outbox.sql first. Safe to repeat.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -f changelog.sql
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
\set slot tieout_ :name
set local lock_timeout = '500ms';

-- hstore turns a row of any types into text literals without loss; to_json does not.
create extension if not exists hstore with schema tieout;

-- Every writer of a table must be allowed to execute capture(), but may reach it through the triggers alone. So it is
-- kept in a schema of its own, apart from the tables, whose readers need USAGE. It is here only while this file runs.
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
create sequence if not exists versions cache 1;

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

-- Writes one message. Returns false, for capture() to pass on.
create or replace function write_message(table_name text, kind text, key text, image text) returns boolean
language plpgsql as $$
declare
    version bigint := nextval('versions');
    id uuid := gen_random_uuid();
    trace text := left(current_setting('tieout.traceparent', true), 255);
    head text := concat('{"v":1,"id":"', id, '","table":', to_json(table_name), ',"version":', version,
                        ',"at":', to_json(clock_timestamp()), ',"traceparent":' || to_json(nullif(trace, '')));
    payload text := concat(head, ',"kind":"', kind, '"', ',"key":' || nullif(key, 'null'),
                           ',"image":' || image, ',"edit":' || nullif(current_setting('tieout.edit', true), ''), '}');
begin
    if octet_length(payload) > 900000 then
        insert into oversize values (version, payload);
        payload := head || ',"kind":"oversize"}';
    end if;
    insert into changelog (version, id, table_name, key, payload)
    values (version, id, table_name, table_name || ':' || case when length(key) > 8000 then 'null' else key end, payload);
    return false;
end $$;

-- Says who made the messages that follow, and which columns they changed.
drop function if exists note_edit(text[], boolean);  -- format 2's
create or replace function note_edit(changed text[], induced boolean, operation "char") returns text language sql
return set_config('tieout.edit', json_build_object(
    'user', coalesce(nullif(current_setting('role'), 'none'), session_user), 'changed', changed,
    'update', operation = 'u', 'induced', induced)::text, true);

-- The table that has this name of tieout.toml now, if any has. Our triggers follow a table through a rename, but
-- once another table has taken its name, what happens to the old one is no longer a change to the replica.
create or replace function table_named(table_name text) returns regclass language plpgsql stable as $$
declare
    dot integer := strpos(table_name, '.');
    schema text := quote_ident(case when dot = 0 then 'public' else left(table_name, dot - 1) end);
    relation regclass;
begin
    if has_schema_privilege(to_regnamespace(schema)::oid, 'usage') then  -- or the lookup would fail the write
        relation := to_regclass(schema || '.' || quote_ident(substr(table_name, dot + 1)));
    end if;
    return case when (pg_identify_object('pg_class'::regclass, relation, 0)).type = 'table' then relation end;
end $$;

-- The names that the key's columns have now, for when the table's owner has renamed one.
create or replace function key_names(row_type regtype, key_numbers smallint[]) returns text[] language sql stable as $$
    select array_agg(a.attname::text order by array_position(key_numbers, a.attnum))
    from pg_type t join pg_attribute a on a.attrelid = t.typrelid
    where t.oid = row_type and a.attnum = any (key_numbers)
$$;

-- capture() runs in the triggers' WHEN clause, which PostgreSQL evaluates as each row is written. The body of an AFTER
-- trigger runs only at the end of the statement, when another trigger may have changed the row again, and the stale
-- row would then get the higher version. It returns false, so nothing is queued either.
-- It is created through replace() to name hstore's schema, which a definer must not take from a search path.
do $do$ begin execute replace($create$

create or replace function capture(
    table_name text, key_names text[], key_numbers smallint[], kept text[], operation "char",
    old_row anyelement, new_row anyelement, guarded boolean default false
) returns boolean language plpgsql security definer
set search_path from current
set datestyle = 'ISO, YMD' set intervalstyle = postgres set timezone = 'UTC'
set extra_float_digits = 3 set bytea_output = hex set lc_monetary = 'C'
as $$
declare
    image @hstore@.hstore;
    key text[];
    old_key text[];
begin
    -- The first test is cheap, and false unless the table has been renamed.
    if replace(pg_typeof(new_row)::text, '"', '') not in (table_name, 'public.' || table_name, 'record')
       and table_named(table_name)::text <> pg_typeof(new_row)::text then
        return false;
    end if;

    -- A very large row may not fit in text, and the write must succeed all the same. Catching the error costs a
    -- subtransaction, which ordinary rows are spared.
    if not guarded and greatest(pg_column_size(old_row), pg_column_size(new_row)) > 65536 then
        begin
            return capture(table_name, key_names, key_numbers, kept, operation, old_row, new_row, true);
        exception when program_limit_exceeded or out_of_memory or internal_error then
            return write_message(table_name, 'uncaptured', 'null', null);
        end;
    end if;

    image := @hstore@.hstore(case when operation = 'd' then old_row else new_row end);
    if not @hstore@.exists_all(image, key_names) then
        key_names := key_names(pg_typeof(new_row), key_numbers);
    end if;
    key := @hstore@.slice_array(image, key_names);
    if operation = 'u' then
        old_key := @hstore@.slice_array(@hstore@.hstore(old_row), key_names);
        if old_key <> key then
            perform write_message(table_name, 'change', array_to_json(old_key)::text, null);
        end if;
    end if;
    -- Columns are kept by name and not dropped by name, so that renaming an excluded one leaks nothing.
    if kept is not null then
        image := @hstore@.slice(image, kept);
    end if;
    return write_message(table_name, 'change', coalesce(array_to_json(key)::text, 'null'),
               case when operation <> 'd' then @hstore@.hstore_to_json(image)::text end);
end $$;

-- For a table that both sides write. A whole image cannot tell an edit from a stale copy, so this adds who changed
-- which columns. `own` are those that this side owns, and `partner` is the pipeline that writes the others.
create or replace function capture_shared(
    table_name text, key_names text[], key_numbers smallint[], kept text[], own text[], partner text,
    operation "char", old_row anyelement, new_row anyelement
) returns boolean language plpgsql security definer
set search_path from current set extra_float_digits = 3
as $$
declare
    induced boolean := current_setting('tieout.origin', true) is not distinct from partner or operation = 'r';
    changed text[] := case when operation = 'r' then '{}' else kept end;  -- 'r' only restates the row
begin
    if operation = 'u' then
        begin
            changed := @hstore@.akeys(@hstore@.delete(@hstore@.slice(@hstore@.hstore(new_row), kept),
                                                      @hstore@.slice(@hstore@.hstore(old_row), kept)));
        exception when program_limit_exceeded or out_of_memory or internal_error then
            changed := own;
        end;
    end if;
    -- The partner's own write never goes back. What one of this side's triggers makes of it does, but only once.
    if induced and operation <> 'r' then
        if current_setting('tieout.quiet', true) = 'on' or (operation <> 'u' and pg_trigger_depth() = 0) then
            return false;
        elsif operation = 'u' then
            changed := array(select unnest(changed) intersect select unnest(own));
        end if;
    end if;
    if changed <> '{}' or operation = 'r' then
        -- An UPDATE that moves a row to another partition comes as a DELETE, and nothing tells it from a real one.
        perform note_edit(changed, induced, case when operation = 'd' and exists (
            select from pg_type t join pg_class c on c.oid = typrelid where t.oid = pg_typeof(old_row) and relkind = 'p'
        ) then 'u' else operation end);
        perform capture(table_name, key_names, key_numbers, kept, operation, old_row, new_row);
        perform set_config('tieout.edit', '', true);
    end if;
    return false;
end $$;

-- PostgreSQL sees no dependency inside capture(). This one keeps DROP EXTENSION from breaking the source's writes.
create or replace function needs_hstore() returns boolean language sql return @hstore@.hstore('a', 'b') is not null;

$create$, '@hstore@', (select extnamespace::regnamespace::text from pg_extension where extname = 'hstore'));
end $do$;

create or replace function never_called() returns trigger language plpgsql as $$ begin return null; end $$;

create or replace function capture_truncate() returns trigger language plpgsql security definer
set search_path from current set timezone = 'UTC' as $$
begin
    if table_named(tg_argv[0]) <> tg_relid then
        return null;
    end if;
    perform note_edit('{}', false, 't');
    perform write_message(tg_argv[0], 'truncate', '[]', null);
    perform set_config('tieout.edit', '', true);
    return null;
end $$;

-- The tables that have our triggers. A comment on one trigger says how, and follows the table through a rename.
-- `storage` changes with whatever alters rows and fires no trigger: a column, a rewrite, a partition, a disabled trigger.
-- It has each column's xmin, since an edit to a two-way field is missed while the column has another name.
create or replace view captured as
select t.tgrelid::regclass as source, note ->> 'table' as table_name, note ->> 'arguments' as arguments,
       note -> 'key' as key, note -> 'kept' as kept, family.*, note -> 'own' as own
from (select slot, t.tgrelid, obj_description(t.oid, 'pg_trigger')::json as note
      from pipeline join pg_trigger t on t.tgname = slot || '_insert' and t.tgparentid = 0 offset 0) as t, lateral (
    select coalesce(bool_and(own.tgenabled = 'A') and count(*) filter (where part.oid = t.tgrelid) = 4, false) as firing,
           md5(string_agg(concat_ws(':', part.oid, part.relfilenode, own.xmin), ',' order by part.oid, own.oid)
               || (select string_agg(concat_ws(':', attname, atttypid, atttypmod, xmin), ',' order by attnum)
                   from pg_attribute where attrelid = t.tgrelid and attnum > 0)) as storage
    from pg_class part
    left join pg_trigger own on own.tgrelid = part.oid and own.tgname::text = any (
        array[slot || '_insert', slot || '_update', slot || '_delete', slot || '_truncate'])
    where part.oid = any (array(select t.tgrelid union select relid from pg_partition_tree(t.tgrelid)))
) as family;

-- Puts the triggers on a table, under the name that it has in tieout.toml. `kept` lists the only columns to send.
drop procedure if exists capture_table(regclass, text, text[], text[]);  -- format 1's
create or replace procedure capture_table(
    source regclass, table_name text, key text[], kept text[] default null, own text[] default null, partner text default null
) language plpgsql set search_path from current set lock_timeout = '500ms' as $$
#variable_conflict use_variable
declare
    arguments text := format('%L, %L, %L, %L', table_name, key, (
        select array_agg(attnum order by array_position(key, attname::text))
        from pg_attribute where attrelid = source and attname = any (key)), kept)
        || case when own is null then '' else format(', %L, %L', own, partner) end;
    invocation text := case when own is null then 'capture(' else 'capture_shared(' end || arguments;
    trigger record;
begin
    if exists (select from captured c where c.source = capture_table.source and c.arguments = arguments and firing) then
        return;  -- nothing to change, so take no lock
    end if;
    for trigger in
        select slot || '_' || operation as name, operation, action from pipeline, (values
            ('insert', format('row when (%s, ''i'', null, new.*)) execute function never_called()', invocation)),
            ('update', format('row when (%s, ''u'', old.*, new.*)) execute function never_called()', invocation)),
            ('delete', format('row when (%s, ''d'', old.*, null)) execute function never_called()', invocation)),
            ('truncate', format('statement execute function capture_truncate(%L)', table_name))
        ) as triggers (operation, action)
    loop
        execute format('create or replace trigger %I after %s on %s for each %s',
                       trigger.name, trigger.operation, source, trigger.action);
        -- ALWAYS: bulk loads often run with session_replication_role = replica.
        execute format('alter table %s enable always trigger %I', source, trigger.name);
    end loop;
    execute format('comment on trigger %I on %s is %L', (select slot from pipeline) || '_insert', source,
                   json_build_object('table', table_name, 'arguments', arguments, 'key', key, 'kept', kept, 'own', own));
end $$;

create or replace procedure release_table(source regclass)
language plpgsql set search_path from current set lock_timeout = '500ms' as $$
declare
    operation text;
begin
    foreach operation in array '{insert,update,delete,truncate}'::text[] loop
        execute format('drop trigger if exists %I on %s', (select slot from pipeline) || '_' || operation, source);
    end loop;
end $$;

-- For the trigger that adopt_outbox.sql makes.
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
begin
    insert into commits default values;
    perform set_config(tg_argv[0], '', true);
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

revoke all on function write_message, note_edit, table_named, key_names, fence, require_slot from public;
revoke all on routine capture_truncate, note_commit, move_trigger_functions from public;
grant execute on function capture, capture_shared, never_called to public;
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

revoke all on procedure capture_table, release_table, publish_tables, order_commits from public;

insert into tieout.versions values (:'schema', 3) on conflict (part) do update set version = excluded.version;
