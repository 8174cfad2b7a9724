-- What the handler keeps in the target. `tieout setup` creates the replica tables.
create table if not exists balances (
    counterparty_id integer primary key,
    paid numeric(16, 2) not null,
    payments integer not null
);
