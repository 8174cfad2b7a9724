-- What keeps a pipeline from harming its two databases.
set local search_path = :"schema";

alter table pipeline
    add source_database text,  -- which database the source is, for every kind of pipeline
    add source_xid bigint;     -- how far it was seen to have got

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

-- Any other pipeline may see which tables this one writes, and none of their rows.
grant usage on schema :"schema" to public;
grant select (name, spec, removed, cut_at) on tables to public;
grant select (topic) on progress to public;
