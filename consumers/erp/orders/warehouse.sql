create table stock (sku text primary key, free integer not null);
create table reservations (order_id integer primary key, sku text not null, quantity integer not null);
insert into stock values ('bolt', 100), ('nut', 1);
