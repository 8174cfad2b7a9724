-- A small ERP. The pipeline does not own these tables: it only puts triggers on them.
create table counterparties (
    id integer generated always as identity primary key,
    name text not null,
    tax_id text not null unique
);

create table documents (
    id bigint generated always as identity primary key,
    document_type text not null,
    doc_date date not null,
    counterparty_id integer not null references counterparties,
    account_id integer not null,
    amount numeric(14, 2) not null,
    vat numeric(14, 2) not null,
    status text not null default 'posted',
    memo text,
    updated_at timestamptz not null default now()
);

create table payments (
    id bigint generated always as identity primary key,
    document_id bigint not null references documents,
    amount numeric(14, 2) not null,
    paid_at timestamptz not null default now()
);
create index on payments (document_id);

insert into counterparties (name, tax_id)
select 'Counterparty ' || n, lpad(n::text, 10, '0') from generate_series(1, 200) as n;

insert into documents (document_type, doc_date, counterparty_id, account_id, amount, vat)
select case when n % 20 = 0 then 'credit_note' else 'invoice' end, current_date - n % 90, 1 + n % 200, 4000 + n % 5,
       n * 37 % 90000 / 10.0, n * 37 % 90000 / 50.0
from generate_series(1, 20000) as n;

-- The till edits these too. Accounting owns the VAT, and the till the payment.
create table invoices (
    id integer primary key,
    vat numeric(14, 4) not null,
    paid boolean not null default false,
    updated_at timestamptz not null default now()
);
insert into invoices (id, vat) select n, n * 2.1 from generate_series(1, 100) as n;
