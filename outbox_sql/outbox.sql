-- The outbox, which every pipeline on this source shares. Safe to repeat.
--   psql -1 -v ON_ERROR_STOP=1 -f outbox.sql
set local lock_timeout = '500ms';

create schema if not exists tieout;

-- The format version of each installed part: this file's, and each pipeline's.
create table if not exists tieout.versions (
    part text primary key,
    version integer not null
);

-- The pipelines that stream the outbox. A row may be pruned only when all of them have accounted for it.
-- The last one to be removed leaves its row under the name '(none)', so that the next knows what was delivered.
create table if not exists tieout.pipelines (
    name text primary key,
    -- Events that this snapshot sees are older than the pipeline's slot, and are not owed to it.
    born pg_snapshot,
    -- The pipeline's target has handled or held everything from transactions below this one.
    accounted bigint not null default 0
);

-- A UUID that starts with the time (version 7), so that outbox and inbox indexes grow at one end.
create or replace function tieout.new_id() returns uuid language sql volatile
return (lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
        || '7' || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid;

do $$ begin
    if to_regclass('tieout.outbox') is not null then
        return;  -- even CREATE INDEX IF NOT EXISTS would make writers wait
    end if;
    create sequence tieout.outbox_seq;
    -- The first five columns are Debezium's standard ones, so existing writers can insert directly.
    create table tieout.outbox (
        id uuid primary key default tieout.new_id(),
        aggregatetype varchar(255) not null,
        aggregateid varchar(255) not null,
        type varchar(255) not null,
        payload text,
        traceparent varchar(255) default nullif(left(current_setting('tieout.traceparent', true), 255), ''),
        kind varchar(16) not null default 'event',
        format smallint not null default 1,
        created_at timestamptz not null default clock_timestamp(),
        seq bigint not null default nextval('tieout.outbox_seq'),
        xid bigint not null default pg_current_xact_id()::text::bigint,
        -- One record above Kafka's limit would stop the connector for good.
        constraint payload_is_at_most_900000_bytes check (octet_length(payload) <= 900000)
    );
    create index on tieout.outbox (xid, seq);
    -- The same for payloads that are bytes, such as Avro.
    create table tieout.binary_outbox (like tieout.outbox including all);
    alter table tieout.binary_outbox alter payload type bytea using null;
    -- Where pruned events go, if [keep] archive_outbox is set.
    create table if not exists tieout.outbox_archive (like tieout.outbox);
end $$;

do $$ begin
    if exists (select from pg_attribute where attrelid = 'tieout.outbox'::regclass and attname = 'route') then
        return;
    end if;
    -- For a command or a reply, as JSON: who hears the reply, what it answers, and how long that may take.
    -- For an event it is empty and not NULL, since some Kafka clients fail on a null header.
    alter table tieout.outbox add route varchar(2000) default '';
    alter table tieout.binary_outbox add route varchar(2000) default '';
    alter table tieout.outbox_archive add if not exists route varchar(2000);
    -- Where there is no Debezium: the relay has published all that this snapshot sees.
    alter table tieout.pipelines add relayed pg_snapshot;
    create or replace view tieout.events as
    select xid, seq, id, aggregatetype, aggregateid, type, convert_to(payload, 'UTF8') as payload, traceparent, kind, format,
           created_at, route from tieout.outbox
    union all
    select xid, seq, id, aggregatetype, aggregateid, type, payload, traceparent, kind, format, created_at, route
    from tieout.binary_outbox;
end $$;

do $$ begin
    if not exists (select from pg_attribute where attrelid = 'tieout.pipelines'::regclass and attname = 'target') then
        alter table tieout.pipelines add target uuid,  -- the one target that the pipeline fills
            add missing bigint not null default 0;     -- with no target: events that its topic was found to lack
    end if;
end $$;

-- Adds an event to the caller's transaction and returns its id. An event_id that is in the outbox already adds nothing.
create or replace function tieout.emit(
    aggregate text, key text, type text, payload json, event_id uuid default null, traceparent text default null
) returns uuid language plpgsql as $$
begin
    if octet_length(payload::text) > 900000 then
        raise program_limit_exceeded using
            message = format('tieout.emit: the payload has %s bytes, and the limit is 900000', octet_length(payload::text)),
            hint = 'Store the document in a table, and emit its key.';
    end if;
    event_id := coalesce(event_id, tieout.new_id());
    insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload, traceparent)
    values (event_id, aggregate, key, emit.type, emit.payload::text,
            nullif(left(coalesce(emit.traceparent, current_setting('tieout.traceparent', true)), 255), ''))
    on conflict (id) do nothing;
    return event_id;
end $$;

create or replace function tieout.emit(
    aggregate text, key text, type text, payload text, event_id uuid default null, traceparent text default null
) returns uuid language sql
return tieout.emit(aggregate, key, type, payload::json, event_id, traceparent);

create or replace function tieout.emit(
    aggregate text, key text, type text, payload jsonb, event_id uuid default null, traceparent text default null
) returns uuid language sql
return tieout.emit(aggregate, key, type, payload::json, event_id, traceparent);

-- The same for a command. The payload is JSON, as text, json or jsonb.
create or replace function tieout.send(
    receiver text, key text, type text, payload anycompatible, timeout interval default '5 min', command_id uuid default null,
    reply_to text default null
) returns uuid language plpgsql as $$
begin
    command_id := coalesce(command_id, tieout.new_id());
    insert into tieout.outbox (id, aggregatetype, aggregateid, type, payload, kind, route)
    values (command_id, receiver, key, send.type, send.payload::text::json::text, 'command',
            json_build_object('timeout', date_part('epoch', timeout), 'reply_to', reply_to)::text)
    on conflict (id) do nothing;
    return command_id;
end $$;

insert into tieout.versions values ('outbox', 3) on conflict (part) do update set version = excluded.version;
