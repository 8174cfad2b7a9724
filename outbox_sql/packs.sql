-- Turns a statement's rows into messages. This is a part of changelog.sql.
--
-- A `spec` says how one table is captured. capture_table in triggers.sql makes it.
-- The functions that are marked immutable only read the catalog. The mark has PostgreSQL call them when it plans, and
-- not for each write. It plans again when the table changes, since each call names the table by a regclass constant.

-- A writer may ask lastval() for the id of its new row, and a nextval() of ours would change the answer. So each is
-- followed by put_lastval, which makes this sequence the last one used, with the value that the writer expects.
create sequence if not exists lastvals minvalue -9223372036854775808 cycle;
grant usage on lastvals to public;

-- NULL if we may not read it. lastval() is then left with a sequence of ours, which the writer may not read.
create or replace function get_lastval() returns bigint language plpgsql as $$
begin
    return lastval();
exception
    when object_not_in_prerequisite_state then return 0;
    when insufficient_privilege then return null;
end $$;

create or replace function put_lastval(value bigint) returns bigint language sql
return case when value is not null then setval('lastvals', value, nextval('lastvals') is not null) end;

-- The first of a block of versions, and so that of a message's first row.
create or replace function next_version() returns bigint language plpgsql as $$
declare
    theirs bigint := get_lastval();
    version bigint := nextval('versions') - 4095;
begin
    theirs := put_lastval(theirs);
    return version;
end $$;

-- The time keeps an id unique even when a restore has put the versions back. Each row's id ends with its place.
create or replace function message_id(version bigint) returns uuid language sql
return encode(timestamptz_send(clock_timestamp()) || int8send(version << 16), 'hex')::uuid;

-- `table_name` is JSON.
create or replace function message_text(id uuid, table_name text, version bigint, body text) returns text language sql
return concat('{"v":2,"id":"', id, '","table":' || table_name || ',"version":', version, ',"at":', to_json(clock_timestamp()),
              ',"traceparent":' || to_json(nullif(left(current_setting('tieout.traceparent', true), 255), '')), body);

create or replace function fits_kafka(body text) returns boolean language sql immutable return octet_length(body) <= 899000;

create or replace function append_message(table_name text, kafka_key text, body text) returns boolean
language plpgsql as $$
declare
    version bigint := next_version();
    id uuid := message_id(version);
begin
    if not fits_kafka(body) then
        insert into oversize values (version, message_text(id, to_json(table_name)::text, version, body));
        body := ',"kind":"oversize"}';
    end if;
    insert into changelog (version, id, table_name, key, payload)
    values (version, id, table_name, kafka_key, message_text(id, to_json(table_name)::text, version, body));
    return false;
end $$;

-- With consistency = "key", a row's key chooses one of 12 Kafka keys. Kafka's hash spreads just these evenly over
-- 2, 3, 4, 6 or 12 partitions.
create or replace function lane_of(key text) returns text language sql immutable
return ('{11,4,36,1,18,16,5,13,0,25,6,3}'::text[])[(hashtext(key) & 2147483647) % 12 + 1];

-- `keys`, `rows` and an update's `old_keys` are JSON arrays of one length. A key change becomes a delete and an insert.
create or replace function append_pack(table_name text, by_key boolean, head text, keys text, rows text, old_keys text)
returns boolean language plpgsql as $$
declare
    part record;
begin
    if coalesce(old_keys = keys, true) and not (by_key and strpos(keys, '],[') > 0) then
        return append_message(table_name, case when by_key then lane_of(substr(keys, 2, length(keys) - 2)) else 'commits' end,
                              concat(head, ',"keys":', keys, ',"rows":', rows, '}'));
    end if;
    for part in
        select case when by_key then lane_of(key::text) else 'commits' end as kafka_key,
               string_agg(key::text, ',' order by place, step) as keys, string_agg(image::text, ',' order by place, step) as rows
        from rows from (json_array_elements(old_keys::json), json_array_elements(keys::json), json_array_elements(rows::json))
                 with ordinality as change (old_key, new_key, new_image, place),
             lateral (values (1, old_key, 'null'), (2, new_key, new_image)) as steps (step, key, image)
        where step = 2 or old_key::text <> new_key::text group by 1
    loop
        perform append_message(table_name, part.kafka_key, concat(head, ',"keys":[', part.keys, '],"rows":[', part.rows, ']}'));
    end loop;
    return false;
end $$;

-- For a write whose rows cannot be read. The write succeeds, and the target parks this message.
create or replace function append_uncaptured(table_name text, by_key boolean) returns boolean language sql
return append_pack(table_name, by_key, ',"kind":"uncaptured"', '[null]', '[null]', null);

-- Who made a change to a two-way table, and which columns they changed.
create or replace function edit_of(changed text[], induced boolean, operation "char") returns text language sql stable
return ',"edit":' || json_build_object('user', coalesce(nullif(current_setting('role'), 'none'), session_user),
                                       'changed', changed, 'update', operation = 'u', 'induced', induced);

-- The same for a row, or NULL if the change must not be sent. The operation 'r' only restates the row.
create or replace function shared_edit(source regclass, spec jsonb, operation "char", changed text[]) returns text
language plpgsql stable as $$
declare
    induced boolean := current_setting('tieout.origin', true) is not distinct from spec ->> 'partner';
begin
    if operation = 'r' then
        return edit_of('{}', true, operation);
    end if;
    -- The partner's own write never goes back. What one of this side's triggers makes of it does, but only once.
    if induced then
        if current_setting('tieout.quiet', true) = 'on' or (operation <> 'u' and pg_trigger_depth() = 0) then
            return null;
        elsif operation = 'u' then
            changed := array(select name from unnest(changed) as name where spec -> 'own' ? name);
        end if;
    end if;
    -- An UPDATE that moves a row to another partition comes as a DELETE, and nothing tells it from a real one.
    return case when changed <> '{}' then edit_of(changed, induced, case
        when operation = 'd' and exists (select from pg_class where oid = source and relkind = 'p') then 'u' else operation end) end;
end $$;

-- The table that has this name of tieout.toml now, if any has. Our triggers follow a table through a rename, but
-- once another table has taken its name, what happens to the old one is no longer a change to the replica.
create or replace function table_named(table_name text) returns regclass language plpgsql stable as $$
declare
    dot integer := strpos(table_name, '.');
    schema text := quote_ident(case when dot = 0 then 'public' else left(table_name, dot - 1) end);
    relation regclass;
begin
    if has_schema_privilege(to_regnamespace(schema)::oid, 'usage') then  -- or the lookup would fail the write
        relation := to_regclass(schema || '.' || quote_ident(substr(table_name, dot + 1)));
    end if;
    return case when (pg_identify_object('pg_class'::regclass, relation, 0)).type = 'table' then relation end;
end $$;

-- Whether the table may have a parent or a child. Its statements can then write other tables' rows, and the other way round.
-- Under REPEATABLE READ the catalog can be out of date, which shows as a row that someone has since replaced.
create or replace function has_relatives(source regclass) returns boolean language plpgsql immutable as $$
begin
    return coalesce((
        select bool_or(relhassubclass or relispartition or attinhcount > 0
                       or current_setting('transaction_isolation') <> 'read committed' and not (c.xmax = '0' and a.xmax = '0'))
        from pg_class c join pg_attribute a on attrelid = c.oid and attnum > 0 where c.oid = source), true);
end $$;

-- The names that the columns have now, by their numbers. A query on pg_attribute could be out of date under
-- REPEATABLE READ. A column that was dropped is NULL, and so is an excluded one, whatever it has been renamed to.
create or replace function column_names(source regclass, spec jsonb) returns text[] language plpgsql immutable as $$
declare
    names text[] := '{}';
    name text;
begin
    for number in 1..1600 loop
        name := (pg_identify_object_as_address('pg_class'::regclass, source, number)).object_names[3];
        exit when name is null;
        -- A restored dump has other OIDs, and its columns may have other numbers.
        names[number] := case when not (starts_with(name, '........pg.dropped.')
            or source = (spec ->> 'oid')::oid and spec -> 'excluded' @> to_jsonb(number)) then name end;
    end loop;
    return names;
end $$;

-- The key's columns: by name or, after the table's owner has renamed one, by number.
create or replace function key_columns(source regclass, spec jsonb) returns text[] language sql immutable
return (select array_agg(case when to_jsonb(names) @> (spec -> 'key') then name
                              else names[(spec -> 'key_numbers' ->> (place::int - 1))::int] end order by place)
        from column_names(source, spec) as names, jsonb_array_elements_text(spec -> 'key') with ordinality as key (name, place));

create or replace function sent_columns(source regclass, spec jsonb) returns text[] language sql immutable
return array(select name from unnest(column_names(source, spec)) as name
             where name is not null and (spec -> 'kept' = 'null' or spec -> 'kept' ? name));

create or replace function pack_head(source regclass, spec jsonb) returns text language sql immutable
return ',"kind":"pack","columns":' || array_to_json(sent_columns(source, spec));

-- The rest of this file writes SQL. concat() prints any value with its type's own output function, and no cast of the
-- user's is ever run with our rights.
create or replace function key_sql(source regclass, spec jsonb, alias text) returns text language sql immutable
return (select 'array[' || string_agg(case when name is null then 'null::text' else
                   format('case when num_nulls(%1$s.%2$I) = 0 then concat(%1$s.%2$I) end', alias, name) end, ', ') || ']'
        from unnest(key_columns(source, spec)) as name);

create or replace function row_sql(source regclass, spec jsonb, alias text) returns text language sql immutable
return case when spec -> 'kept' = 'null' then alias || '.*' else (
    select concat('row(', string_agg(format('%s.%I', alias, name), ', '), ')') from unnest(sent_columns(source, spec)) as name) end;

-- SQL that was written for a table is right for as long as this stays the same. A new column does not change it.
create or replace function signature(source regclass, spec jsonb) returns text language plpgsql immutable
set search_path from current as $$
begin
    return md5(concat(pg_identify_object_as_address('pg_class'::regclass, source, 0),
                      key_sql(source, spec, 'n'), row_sql(source, spec, 'n')));
end $$;

-- A row's literal, or an empty text if that would pass 1 GB.
create or replace function printed(anyelement) returns text language plpgsql stable as $$
begin
    return concat($1);
exception when program_limit_exceeded or out_of_memory or internal_error then
    return '';
end $$;

-- For a row trigger, whose row is `n` and whose former row is `o`: the keys, the rows, the old keys, the changed columns.
create or replace function one_row_sql(source regclass, spec jsonb, operation text) returns text language sql immutable
return format(
    'array[array_to_json(array[%s])::text, case when %4$s = ''d'' then ''[null]'' else array_to_json(array[concat(%2$s)])::text end, '
    'case when %4$s = ''u'' then array_to_json(array[%3$s])::text end, %5$s]',
    key_sql(source, spec, 'n'), row_sql(source, spec, 'n'), key_sql(source, spec, 'o'), operation,
    case when spec -> 'own' = 'null' then 'null' else (
        select concat('array_remove(array[', string_agg(format(
            'case when %s <> ''u'' or concat(row(o.%2$I)) <> concat(row(n.%2$I)) then %2$L end', operation, name), ', '),
            ']::text[], null)::text')
        from unnest(sent_columns(source, spec)) as name) end);

-- For a statement trigger: each row's `key`, `image` and `old_key`, in the order of the writes.
--
-- A statement's rows reach us only when it ends. By then a nested statement may have changed them again: one in a
-- trigger, in a function or in a WITH. The `careful` query therefore takes only the keys, and reads their rows anew.
create or replace function changes_sql(source regclass, spec jsonb, operation text, careful boolean) returns text
language plpgsql stable as $$
declare
    key text := key_sql(source, spec, 'n');
    image text := format('case when pg_column_size(%1$s) > 65536 then printed(%1$s) else concat(%1$s) end', row_sql(source, spec, 'n'));
    columns text[] := key_columns(source, spec);
    keys text := (select string_agg(format('n.%I', name), ', ') from unnest(columns) as name where name is not null);
    same_key text;
begin
    if careful and array_position(columns, null) is null then
        -- The index's own operators, since a type's `=` need not be on our search path.
        select string_agg(format('n.%1$I operator(%2$s.=) wanted.%1$I', name, coalesce((
            select oprnamespace::regnamespace::text
            from pg_index join pg_attribute on attrelid = indrelid and attname = name
            join pg_opclass c on c.oid = indclass[array_position(indkey::int2[], attnum)]
            join pg_amop on (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
            join pg_operator o on o.oid = amopopr where indrelid = source and indisunique limit 1), 'pg_catalog')), ' and ')
        into same_key from unnest(columns) as name;
        -- Under REPEATABLE READ we may also see a row with that key which someone else has since deleted.
        return format(
            'select coalesce(found.key, %s) as key, found.image, null::text[] as old_key '
            'from (select distinct on (%s) %s from (%s) as n) as wanted left join lateral ('
            'select %2$s as key, %5$s as image from only %6$s as n where %7$s and age(n.xmin) <= 0 limit 1) as found on true',
            key_sql(source, spec, 'wanted'), key, keys,
            concat_ws(' union all ', case when operation <> 'INSERT' then format('select %s from old_rows as n', keys) end,
                                     case when operation <> 'DELETE' then format('select %s from new_rows as n', keys) end),
            image, source, same_key);
    end if;
    return format(case operation
        when 'INSERT' then 'select %s as key, %s as image, null::text[] as old_key from new_rows as n'
        when 'DELETE' then 'select %s as key, null::text as image, null::text[] as old_key from old_rows as n'
        else 'select key, image, old_key from (select row_number() over () as place, %s as key, %s as image from new_rows as n) as new '
             'join (select row_number() over () as place, %1$s as old_key from old_rows as n) as old using (place) order by place'
        end, key, image);
end $$;

-- Any number of rows, in packs of about 400 kB and at most 2,000 rows. What does not fit in work_mem waits on disk.
create or replace function packs_sql(source regclass, spec jsonb, operation text, careful boolean) returns text language sql stable
return format(
    'select array_to_json(array_agg(key))::text, array_to_json(array_agg(image))::text, '
    '       array_to_json(array_agg(old_key) filter (where old_key is not null))::text '
    'from (select *, row_number() over upto as place, '
    '             sum(greatest(200, pg_column_size(key) + coalesce(octet_length(image), 0))) over upto / 400000 as pack '
    '      from (%s offset 0) as changes window upto as (rows unbounded preceding) order by pack, place) as cut '
    'group by pack order by pack', changes_sql(source, spec, operation, careful));

-- The same for a statement that fits in one pack, for far less. It gives no row for any other.
create or replace function one_pack_sql(source regclass, spec jsonb, operation text, careful boolean) returns text language sql stable
return format(
    'select %s where (select count(*) <= 1000 and sum(pg_column_size(n.*)) < 400000 from (select * from %s_rows limit 1001) as n)',
    case when careful then format(
        'array_to_json(array_agg(key))::text, array_to_json(array_agg(image))::text, null from (%s) as changes',
        changes_sql(source, spec, operation, careful))
    else format(case operation
        when 'INSERT' then '%1$s%3$s from new_rows as n%2$s, %1$sconcat(%4$s) from new_rows as n%2$s, null'
        when 'DELETE' then '%1$s%3$s from old_rows as n%2$s, %1$snull::text from old_rows%2$s, null'
        else '%1$s%3$s from new_rows as n%2$s, %1$sconcat(%4$s) from new_rows as n%2$s, %1$s%3$s from old_rows as n%2$s' end,
        'array_to_json(array(select ', '))::text', key_sql(source, spec, 'n'), row_sql(source, spec, 'n')) end,
    case operation when 'DELETE' then 'old' else 'new' end);

-- A statement that wrote one small row and kept its key, as most do, takes just this INSERT. For any other it inserts nothing.
create or replace function single_row_sql(source regclass, spec jsonb, operation text) returns text language sql stable
return (select format(
    'insert into changelog (version, id, table_name, key, payload) '
    'select _version, _id, %1$L, %2$s, message_text(_id, %3$L, _version, body) '
    'from (select concat(pack_head(%4$L::regclass, %5$L::jsonb) || '',"keys":['', array_to_json(%6$s), %7$s) as body%8$s '
    '      from %9$s and not exists (select from %10$s_rows offset 1) offset 0) as one where fits_kafka(body)',
    spec ->> 'table', case when by_key then 'lane_of(key)' else '''commits''' end, spec -> 'table', source::oid, spec, key,
    case operation when 'DELETE' then '''],"rows":[null]}''' else format('''],"rows":['', to_json(concat(%s)), '']}''', image) end,
    case when by_key then format(', array_to_json(%s)::text as key', key) end,
    format(case operation
        when 'DELETE' then 'old_rows as n where true'
        when 'INSERT' then 'new_rows as n where pg_column_size(%1$s) <= 65536'
        else 'new_rows as n, old_rows as o where pg_column_size(%1$s) <= 65536 and %2$s = %3$s' end,
        image, key, key_sql(source, spec, 'o')),
    case operation when 'DELETE' then 'old' else 'new' end)
from key_sql(source, spec, 'n') as key, row_sql(source, spec, 'n') as image, cast(spec ->> 'by_key' as boolean) as by_key);

revoke all on function append_message, append_pack, append_uncaptured from public;
