-- What keeps a pipeline from harming its two databases.
set local search_path = :"schema";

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
    image text not null
);
