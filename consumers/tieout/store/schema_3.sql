-- What keeps a pipeline from harming its two databases.
set local search_path = :"schema";

alter table pipeline
    add source_database text,  -- which database the source is, for every kind of pipeline
    add source_xid bigint,     -- how far it was seen to have got
    add handled text[];        -- the streams that have had handlers since set-up. NULL if there are none

alter table tables
    add cause_known boolean,  -- whether the doubt explains why many rows may differ
    add load_run bigint;      -- the replica had rows at set-up, and this run keeps those that get replaced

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
    error text
) with (fillfactor = 20);
