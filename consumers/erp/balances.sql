-- What the handler keeps in the target. `tieout setup` creates the replica tables.
create table if not exists balances (
    counterparty_id integer primary key,
    paid numeric(16, 2) not null,
    payments integer not null
);

-- The till's own view of the ERP's invoices. It takes no fractions of a cent.
create table if not exists till_bills (
    id integer primary key,
    tax numeric(14, 2) not null,
    paid boolean not null,
    updated_at timestamptz not null default now()
);
