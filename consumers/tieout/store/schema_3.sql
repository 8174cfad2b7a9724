-- What keeps a pipeline from harming its two databases.
set local search_path = :"schema";

alter table pipeline
    add source_database text,  -- which database the source is, for every kind of pipeline
    add source_xid bigint,     -- how far it was seen to have got
    add handled text[];        -- the streams that have had handlers since set-up. NULL if there are none

alter table tables
    add cause_known boolean,  -- whether the doubt explains why many rows may differ
    add has_layout boolean not null default false,  -- the type row_... exists for its columns, so packs need no opening
    add load_run bigint,      -- the replica has rows of someone else's, and this run keeps those that get replaced
    add left_out text[],      -- the source's columns that the replica lacked when a person last chose its columns
    add counted_writes bigint;  -- for a replica with no trigger of ours: how many of the server's counted writes are explained

alter table halts add retried boolean not null default false;  -- a new consumer or a changed table lifts it

alter table verdicts add touched boolean not null default false;  -- it covered only rows that someone else had written

alter table progress add position bigint not null default 0;  -- of the last whole transaction, in the source's log

-- The replicas of tables that are captured by triggers or from the log have all that committed before this time.
create function source_time() returns timestamptz language sql stable security definer set search_path = pg_catalog, pg_temp
return (select case when every(fence_at is not null) then min(greatest(fence_at, reached_at)) end from progress
        where topic !~ '[.]events$' and topic in (select topic from progress where fence_at is not null));
grant execute on function source_time to public;

-- Large packs that have been applied or held.
create table receipts (
    version bigint primary key,
    event_id uuid not null,
    at timestamptz not null default now()
);

-- Fences that have come through Kafka, and that the source must still remember.
create table markers (
    topic text,
    partition integer,
    "offset" bigint,
    fence bigint not null,
    at timestamptz not null,
    primary key (topic, partition, "offset")
);

-- Any other pipeline may see which tables this one writes and from where, and none of their rows.
grant usage on schema :"schema" to public;
grant select (name, spec, removed, cut_at) on tables to public;
grant select (topic) on progress to public;
grant select (source_database) on pipeline to public;

-- Which of a source's binlogs each stretch of a partition came from. Binlogs that follow each other have rising epochs.
create table binlogs (
    table_id integer,
    partition integer,  -- -1 stands for all that was applied before there were epochs
    epoch bigint,
    span json not null,
    primary key (table_id, partition, epoch)
) with (fillfactor = 20);

-- The two halves of a key change can be in different partitions. The half that comes first leaves a row here for the
-- other: the delete its last image, and the create no image.
create table moves (
    table_id integer,
    position numeric,
    image text,
    primary key (table_id, position)
);

-- Rows that lost a tie with another spelling of their key. One comes back if that spelling is deleted at its position.
create table rivals (
    table_id integer not null,
    key text[] not null,
    version numeric not null,
    event_id uuid,
    image text not null,
    id bigint generated always as identity primary key
);

-- Each job's last success and last error, in whichever process it ran.
create table jobs (
    name text primary key,
    succeeded_at timestamptz,
    failed_at timestamptz,
    error text,
    failures integer not null,          -- in a row, not counting outages
    age_limit float8,                   -- seconds within which it should succeed again
    wanted_since timestamptz not null,  -- some process has been running it from then...
    wanted_at timestamptz not null      -- ...until then
) with (fillfactor = 20);

-- How the catalog last described each table, in the source and in the target.
create table fingerprints (
    table_id integer,
    side text,
    files text[] not null,
    definitions text[] not null,
    primary key (table_id, side)
);

-- Writes to a replica that were not ours. Other people's transactions insert here, so nothing may make that fail.
create table touches (
    table_id integer,
    -- From the clock, since a sequence would change the writer's lastval().
    id bigint not null default (extract(epoch from clock_timestamp()) * 1e9)::bigint + pg_backend_pid() % 1000,
    tie uuid not null default gen_random_uuid(),
    key text[],  -- as the replica prints it. NULL stands for any row
    action text not null,
    role text default coalesce(nullif(current_setting('role'), 'none'), session_user),
    application text default current_setting('application_name'),
    at timestamptz not null default clock_timestamp(),
    primary key (table_id, id, tie)
);

-- It is not truly immutable. Saying so has PostgreSQL call it once for a statement, and not once for each row.
create function is_our_write() returns boolean language plpgsql immutable as $$
begin
    return pg_catalog.current_setting('tieout.writing', true) is not distinct from 'on'
           and pg_catalog.pg_trigger_depth() = 0;
end $$;
grant execute on function is_our_write to public;

-- Rows that we have written, until they are added to tables.counted_writes.
create table own_writes (
    table_id integer,
    id bigint generated always as identity,
    rows bigint not null,
    primary key (table_id, id)
);
