create table customers (id integer primary key, balance numeric(12, 2) not null, email text);
create table takings (amount numeric(12, 2) not null);
create table orders (id integer generated always as identity primary key, status text not null default 'placed', note text);
insert into customers values (1, 1000, 'one@example.com'), (2, 5, 'two@example.com'), (3, 1000, null);

-- select place_order(1, 'bolt', 2, 19.90)
create function place_order(customer integer, sku text, quantity integer, amount numeric) returns integer
language plpgsql as $$
declare
    placed integer;
begin
    insert into orders default values returning id into placed;
    perform tieout.emit('order', placed::text, 'OrderPlaced',
                        json_build_object('customer', customer, 'sku', sku, 'quantity', quantity, 'amount', amount));
    return placed;
end $$;
